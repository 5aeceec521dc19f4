"""Train from a checkout. The same as `surefoot train`; see `python run.py --help`."""

import sys

from surefoot.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
