"""`python -m rlcore` runs the same command line as `rlcore`."""

from rlcore.cli import main

raise SystemExit(main())
