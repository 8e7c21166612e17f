"""Shows a run's progress in a Jupyter notebook, as a bar that needs no widgets."""

import html
import sys
from typing import Any


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBar:
    """One stage's bar in the output of the cell that is running. It stays there afterwards."""

    def __init__(self, name: str, total: int) -> None:
        self._name = name
        self._total = total
        self._handle: Any = None

    def show(self, done: int, figures: str) -> None:
        """Draws the bar, or brings it up to date."""
        bar = f'<progress value="{done}" max="{self._total}" style="width:16em;vertical-align:middle"></progress>'
        forms = {
            "text/html": f'<div class="tex2jax_ignore">{html.escape(self._name)} {bar} {html.escape(figures)}</div>',
            "text/plain": f"{self._name}: {figures}",
        }
        if self._handle:
            self._handle.update(forms, raw=True)
        else:
            self._handle = sys.modules["IPython"].display.display(forms, raw=True, display_id=True)
