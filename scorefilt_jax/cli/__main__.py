"""``python -m scorefilt_jax.cli`` is the ``scorefilt`` command."""

import sys

from scorefilt_jax.cli import main

sys.exit(main())
