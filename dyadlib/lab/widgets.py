"""Controls above a picture that they redraw.

The first picture and its caption are in the output too, for a reader who has no kernel.
"""

import base64
import html
import io
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ipywidgets
from matplotlib import pyplot
from matplotlib.figure import Figure

from dyadlib.lab.lettering import make_legible


class View(NamedTuple):
    caption: str  # shown as plain text, so it may quote the reader
    figure: Figure | None = None


class Explorer:
    """Shows `draw(**values of the controls)` at each change, or at each click of a `button`.

    A text box counts as changed on Enter. `first` stands in until then, where even one call of
    `draw` would cost too much.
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
        self.caption, self.picture = ipywidgets.HTML(), ipywidgets.Image(format="png")
        self.picture.layout.width = "fit-content"
        for control in self.controls.values():
            control.style.description_width = "7em"
            if is_text := isinstance(control, ipywidgets.Text):
                control.continuous_update = False
            if is_text or not self.button:
                control.observe(self._refresh, "value")
        if self.button:
            self.button.on_click(self._refresh)
        self._show(first or self._drawn())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        parts = [*self.controls.values(), *([self.button] if self.button else [])]
        row = ipywidgets.HBox(parts, layout={"flex_flow": "row wrap"})
        whole = ipywidgets.VBox([row, self.caption, self.picture])
        # Written out, since Colab's ipywidgets 7 has no method that returns it.
        view = {"version_major": 2, "version_minor": 0, "model_id": whole.model_id}
        forms: dict[str, Any] = {"application/vnd.jupyter.widget-view+json": view}
        png = {"image/png": base64.b64encode(self.picture.value).decode()}
        return forms | {"text/plain": self.view.caption} | (png if self.view.figure else {})

    def _drawn(self) -> View:
        try:
            return self.draw(**{name: each.value for name, each in self.controls.items()})
        except ValueError as error:
            return View(f"Cannot do that: {error}.")

    def _refresh(self, _: Any) -> None:
        if self.button:
            self.button.disabled = True
        try:
            self._show(self._drawn())
        except Exception as error:  # JupyterLab hides a callback's traceback in its log
            self._show(View(f"That failed. {type(error).__name__}: {error}"))
        finally:
            if self.button:
                self.button.disabled = False

    def _show(self, view: View) -> None:
        self.view = view
        self.caption.value = f'<div style="white-space: pre-wrap">{html.escape(view.caption)}</div>'
        self.picture.layout.display = None if view.figure else "none"
        if view.figure:
            make_legible(view.figure)
            buffer = io.BytesIO()
            view.figure.savefig(buffer, format="png", dpi=100)
            pyplot.close(view.figure)
            self.picture.value = buffer.getvalue()
