#!/usr/bin/env python
"""Train or evaluate with fast-reid's flags. The same as `fastvehicle train`."""

import sys

from fastvehicle.cli.main import program

if __name__ == "__main__":
    program(["train", *sys.argv[1:]])
