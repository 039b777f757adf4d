"""python play.py [--params FILE] [NAME=VALUE ...]"""

import sys

from d4pg.cli import run

if __name__ == "__main__":
    run(["play", *sys.argv[1:]])
