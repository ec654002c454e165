"""Imported first: says so if a file of the user's hides the `collectives` package."""

import importlib.util

_found = importlib.util.find_spec("collectives")
if _found and not (
    _found.submodule_search_locations and importlib.util.find_spec("collectives.backend")
):
    raise ImportError(
        f"{_found.origin or 'A folder named collectives'} shadows the `collectives` package that "
        "parallel-device needs. Rename it."
    )
