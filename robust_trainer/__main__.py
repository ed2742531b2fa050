"""The command, for ``python -m robust_trainer``."""

from .cli import main

raise SystemExit(main())
