import pytest

from tests.prompt.models import encoder_for


@pytest.fixture
def encoder(tmp_path):
    return encoder_for(tmp_path)
