import pickle

import cloudpickle
import pytest

from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.runner.backends.key_sharing import share_secret_key


def test_secret_key_is_in_no_pickle(keys):
    key_holder = KeyHolder(keys[0], None, 1.0, None)
    with pytest.raises(TypeError, match="never pickled"):
        cloudpickle.dumps(key_holder)
    with share_secret_key(key_holder) as shared:
        data = cloudpickle.dumps(shared)
        assert len(data) < 1000 < len(keys[0].key)
        assert pickle.loads(data).secret_key.key == keys[0].key
