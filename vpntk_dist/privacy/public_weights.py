"""Weights reach the public with no noise: whole in a classifier, and through all that is drawn with them."""

import os
from pathlib import Path

from vpntk_dist.common.errors import UserError
from vpntk_dist.privacy import register

#: Lists folders that hold public weights only, as on a machine that cannot reach the model hub.
PUBLIC_FOLDERS = "VPNTK_PUBLIC_WEIGHTS"


def require_public_weights(source: str | Path, confirmed: bool, flag: str = "--weights-are-public") -> None:
    """Insist on the user's word for weights or code from this machine. `source` is their path, or what names them."""
    folders = [Path(folder).resolve() for folder in os.environ.get(PUBLIC_FOLDERS, "").split(os.pathsep) if folder]
    is_listed = Path(source).exists() and any(map(Path(source).resolve().is_relative_to, folders))
    if register.is_in_use() and not (confirmed or is_listed):
        raise UserError(
            f"The weights of {source} would be published, or shape what is, with no protection. If they were never "
            f"trained or tuned on private images, confirm that with {flag}. Otherwise use a public model."
        )
