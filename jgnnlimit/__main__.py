import sys

from jgnnlimit._cli import main

sys.exit(main())
