import pytest

from tests.support import ranks


@pytest.fixture(autouse=True)
def gpu():
    if not ranks.GPUS:
        pytest.skip("needs a GPU")
