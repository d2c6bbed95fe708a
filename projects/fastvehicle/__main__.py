"""`python -m fastvehicle` is the `fastvehicle` command."""

from fastvehicle.cli.main import program

if __name__ == "__main__":
    program()
