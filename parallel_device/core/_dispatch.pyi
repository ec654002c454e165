from typing import Any

apply: Any
evaluate: Any

def set_up(*objects: object) -> None: ...
