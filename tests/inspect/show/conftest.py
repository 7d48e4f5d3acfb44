"""`show` is tested on the projects that `verify` is tested on."""

from tests.verify.conftest import blended, blended_built, lock_parsed_once, small, small_built

__all__ = ["blended", "blended_built", "lock_parsed_once", "small", "small_built"]
