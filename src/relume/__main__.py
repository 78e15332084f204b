"""`python -m relume` is the `relume` command."""

from relume.cli.main import main

raise SystemExit(main())
