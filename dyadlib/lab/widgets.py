"""Controls above a picture that they redraw.

The picture and its caption are ordinary outputs, replaced in place. So a saved notebook shows them
wherever it is read, and only the controls need a kernel.
"""

import base64
import io
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ipywidgets
from IPython.display import DisplayHandle
from IPython.display import display as show
from matplotlib.figure import Figure


class View(NamedTuple):
    caption: str  # shown as plain text, so it may quote the reader
    figure: Figure | None = None


class Explorer:
    """Shows `draw(**values of the controls)` at each change, or at each click of a `button`.

    `first` stands in until then, where even one call of `draw` would cost too much.
    """

    def __init__(
        self,
        draw: Callable[..., View],
        controls: Mapping[str, ipywidgets.ValueWidget],
        button: str | None = None,
        first: View | None = None,
    ) -> None:
        self.draw, self.controls = draw, dict(controls)
        self.button = ipywidgets.Button(description=button) if button else None
        self._caption, self._picture = DisplayHandle(), DisplayHandle()
        for control in self.controls.values():
            control.style.description_width = "7em"
            if not self.button:
                control.observe(self._refresh, "value")
        if self.button:
            self.button.on_click(self._refresh)
        self.view = first or self._drawn()

    def _ipython_display_(self) -> None:
        parts = [*self.controls.values(), *([self.button] if self.button else [])]
        show(ipywidgets.HBox(parts, layout={"flex_flow": "row wrap"}))
        self._caption.display({"text/plain": self.view.caption}, raw=True)
        self._picture.display(_picture(self.view.figure), raw=True)

    def _drawn(self) -> View:
        try:
            return self.draw(**{name: each.value for name, each in self.controls.items()})
        except ValueError as error:
            return View(f"Cannot do that: {error}.")

    def _refresh(self, _: Any) -> None:
        if self.button:
            self.button.disabled = True
        try:
            self.view = self._drawn()
        except Exception as error:  # JupyterLab hides a callback's traceback in its log
            self.view = View(f"That failed. {type(error).__name__}: {error}")
        finally:
            if self.button:
                self.button.disabled = False
        self._caption.update({"text/plain": self.view.caption}, raw=True)
        self._picture.update(_picture(self.view.figure), raw=True)


def _picture(figure: Figure | None) -> dict[str, str]:
    if figure is None:
        return {"text/plain": ""}
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    png = base64.b64encode(buffer.getvalue()).decode()
    return {"text/plain": "Figure: the widget's picture", "image/png": png}
