import pytest


@pytest.fixture(autouse=True)
def gpu():
    # Not at the top: it hides the GPUs from this process, and so from pytest-xdist's workers.
    from tests.support import ranks

    if not ranks.GPUS:
        pytest.skip("needs a GPU")
