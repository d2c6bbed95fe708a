"""The `fastvehicle` command on emulated GPUs. Processes that it spawns import this file too."""

from tests.cuda import emulation

emulation.install()

if __name__ == "__main__":
    from fastvehicle.cli.main import program

    program()
