"""Runs each test once for each recorded release."""

import pytest

from tests.compatibility.release import RELEASES, Release


@pytest.fixture(scope="session", params=sorted(RELEASES.iterdir()), ids=lambda path: path.name)
def release(request):
    return Release(request.param)
