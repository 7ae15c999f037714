import os

import pytest

# Ranks are forked from this process, and a fork does not survive OpenMP's threads.
os.environ["OMP_NUM_THREADS"] = "1"
pytest.register_assert_rewrite("tests.support")
