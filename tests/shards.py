"""How CI divides the tests between two versions of JAX, by SCOREFILT_TEST_SHARD=0 or 1."""

import os

SHARD = os.environ.get("SCOREFILT_TEST_SHARD")
# These are compiled as a user's programs are.
CORE = ("core/", "backend/", "solvers/", "score/test_filter", "kalman/test_engine")
# These lean on JAX's internals, so they run in both shards. The last divides its own cases.
BOTH = ("core/", "backend/", "solvers/test_implicit", "kalman/test_engine", "test_conformance")
# These slow ones are divided case by case; the tests of other files share compiled code.
ALTERNATING = ("test_docs", "test_notebooks", "test_disk", "test_kernels")


def is_core(item):
    return any(part in item.path.as_posix() for part in CORE)


def takes(turn):
    """Whether this run has the case with this number."""
    return SHARD is None or turn % 2 == int(SHARD)


def chosen(items):
    files = sorted({item.path for item in items})

    def belongs(item):
        if item.path.stem in ALTERNATING:
            return takes([other for other in items if other.path == item.path].index(item))
        return any(part in item.path.as_posix() for part in BOTH) or takes(files.index(item.path))

    return [item for item in items if belongs(item)]
