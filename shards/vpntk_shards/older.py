"""What stored shards leave unsaid, and how it is worked out.

The first manifests have no `readable`, `most_copies` or `hashes_sha256`, and neither have hand-made ones or those of
synthetic sets. One without `fit` means `crop`, which is why that is the field's default. A key that is no longer
written, such as `sketch`, is passed over.
"""

from contextlib import suppress

import numpy as np
import safetensors
from platformdirs import user_cache_path
from tqdm import tqdm

from .atomic import write_file
from .hashes import Hashes
from .images import content_hash
from .reading import ShardSet
from .threads import in_threads

# Fewer images are decoded in a few seconds, and leave no trace in the cache.
_WORTH_CACHING = 5_000


def decoded_hashes(shards: ShardSet) -> Hashes:
    """For shards that recorded none. They are decoded once, and the hashes kept in the user's cache."""
    cached = user_cache_path("vpntk") / "hashes" / f"{shards.manifest.fingerprint}.safetensors"
    with suppress(OSError, safetensors.SafetensorError):
        return Hashes.parse(cached.read_bytes())

    def hashed(block: int) -> np.ndarray:
        return np.array([content_hash(sample.data) for sample in shards.read(block)], np.uint64)

    count = len(shards.blocks)
    blocks = tqdm(in_threads(hashed, range(count)), total=count, desc="hash", unit="block", disable=None)
    content = np.concatenate([np.empty(0, np.uint64), *blocks])
    hashes = Hashes(content, content)
    if len(content) >= _WORTH_CACHING:
        with suppress(OSError):
            write_file(cached, hashes.encode(), mode=0o600)
    return hashes
