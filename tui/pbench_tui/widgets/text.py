"""Widgets for text that are quick to draw, since a key must be answered at once."""

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual import events
from textual.content import Content
from textual.geometry import Region
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.style import Style as ContentStyle
from textual.widgets import Static


class Line(Static):
    """Shows text that is never read as markup, and draws it again only if it has changed."""

    def __init__(self, id: str | None = None, classes: str | None = None) -> None:  # noqa: A002 (Textual's name)
        super().__init__(markup=False, id=id, classes=classes)
        self.shown: Text | Content = Text()

    def show(self, text: Text | Content) -> None:
        if type(text) is not type(self.shown) or (text.plain, text.spans) != (self.shown.plain, self.shown.spans):
            before, self.shown = self.shown, text
            self.update(text, layout=self._may_change_height(before.plain, text.plain))

    def _may_change_height(self, before: str, after: str) -> bool:
        """Says whether the screen must be laid out anew, which is most of what a key would cost."""
        if self.styles.height and self.styles.height.is_cells:
            return False
        lines = f"{before}\n{after}".split("\n")
        return before.count("\n") != after.count("\n") or not before or max(map(cell_len, lines)) > self.size.width


class LinesView(ScrollView):
    """Draws only the lines on the screen. Looking up a style is slow, so that is done once for each drawing."""

    def __init__(self) -> None:
        super().__init__()
        self._styles_by_name: dict[str, Style] = {}

    def style_of(self, component: str = "") -> Style:
        """Returns the style of a component, or with none the widget's own."""
        if component not in self._styles_by_name:
            self._styles_by_name[component] = self.get_component_rich_style(component) if component else self.rich_style
        return self._styles_by_name[component]

    def render_lines(self, crop: Region) -> list[Strip]:
        self._styles_by_name = {}
        return super().render_lines(crop)


class KeyBar(Line):
    """Shows the keys. Textual's own footer mounts a widget for each key, which is half the cost of changing screens."""

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _screen: self._list_keys(), immediate=True)

    def _list_keys(self) -> None:
        keys: dict[str, Content] = {}
        for _, binding, enabled, _ in self.screen.active_bindings.values():
            if binding.show and enabled:
                label = Content.assemble(
                    (self.app.get_key_display(binding), "bold $text-accent"), " ", binding.description
                )
                keys.setdefault(binding.description, label.stylize(ContentStyle.from_meta({"key": binding.key})))
        self.show(Content(" " if self.app.size.width < 100 else "  ").join(keys.values()))

    def on_click(self, event: events.Click) -> None:
        if key := event.style.meta.get("key"):
            self.app.simulate_key(key)
