import pytest

from tests.support.scene import Scene


@pytest.fixture
def scene():
    return Scene()


@pytest.fixture
def wire(scene):
    return scene.dial()
