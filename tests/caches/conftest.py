import pytest

import attnhead_ext as ah
import models


@pytest.fixture
def model():
    return models.small("llama")


@pytest.fixture
def heads(model):
    return ah.attach(model)
