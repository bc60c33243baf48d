"""The fields of a form. Each posts `Field.Changed` when its value does."""

import shlex
from asyncio import to_thread
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from textual import events, on, work
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.message import Message
from textual.style import Style
from textual.widget import Widget
from textual.widgets import Input, Label, OptionList, TextArea

from pbench.models.offers import SIMULATED_OFFER, Offer, hosted_offers, local_offers
from pbench.settings import Flag
from pbench.text import one_line, printable
from pbench_tui.widgets.text import Line, Notice, text_input

_MOST_SHOWN = 60  # models; typing finds the rest


class Field(Vertical):
    """Lays out a label, a control, and a line for what is wrong with it."""

    class Changed(Message):
        pass

    def __init__(self, label: str, about: str, control: Widget, *below: Widget) -> None:
        self.about, self.mistake = about, Notice(classes="mistake")
        super().__init__(Horizontal(Label(label), control), *below, self.mistake)

    @property
    def value(self) -> Any:
        """Returns None for a setting that is left to its default. It raises ValueError on an open quote."""
        raise NotImplementedError

    def show_mistake(self, mistake: str) -> None:
        self.mistake.show(mistake and f"✗ {mistake}")


class _Choices(Line, can_focus=True):
    BINDINGS = [Binding("left", "step(-1)", show=False), Binding("right,space", "step(1)", show=False)]

    def __init__(self, words: Sequence[str], chosen: int) -> None:
        super().__init__()
        self._words, self.chosen, self.is_touched = words, chosen, False
        self._draw()

    def choose(self, index: int) -> None:
        self.chosen, self.is_touched = index % len(self._words), True
        self._draw()
        self.post_message(Field.Changed())

    def action_step(self, step: int) -> None:
        self.choose(self.chosen + step)

    def on_click(self, event: events.Click) -> None:
        if "index" in event.style.meta:
            self.choose(event.style.meta["index"])

    def _draw(self) -> None:
        options = (
            Content.styled(f"(•) {word}", "bold") if index == self.chosen else Content(f"( ) {word}")
            for index, word in enumerate(self._words)
        )
        self.show(Content("  ").join(one.stylize(Style.from_meta({"index": at})) for at, one in enumerate(options)))


class ChoiceField(Field):
    """Offers a few values side by side, each in its own words."""

    def __init__(self, label: str, about: str, options: dict[str, Any], chosen: int = 0) -> None:
        self.control, self._values = _Choices(list(options), chosen), list(options.values())
        super().__init__(label, about, self.control)

    @property
    def value(self) -> Any:
        return self._values[self.control.chosen]


class TextField(Field):
    """Takes typed text. A path counts only once it is left, since the first letters of one may name the whole disk."""

    def __init__(
        self, label: str, about: str, hint: str, value: str = "", *, several: bool = False, is_path: bool = False
    ) -> None:
        self.control = text_input(value, hint, select_on_focus=False)
        self._text, self._several, self._is_path = value, several, is_path
        super().__init__(label, about, self.control)

    @property
    def value(self) -> Any:
        return (tuple(shlex.split(self._text)) if self._several else self._text) or None

    @on(Input.Changed)
    def _on_typing(self) -> None:
        if not (self._is_path and self.control.has_focus):
            self.accept()

    @on(Input.Blurred)
    @on(Input.Submitted)
    def accept(self) -> None:
        if self._text != (text := self.control.value.strip()):
            self._text = text
            self.post_message(Field.Changed())


class PassageField(Field):
    """Takes several lines, beginning with those that it is given. Its value is None until they are changed."""

    def __init__(self, label: str, about: str) -> None:
        self.control, self._given = TextArea(compact=True, highlight_cursor_line=False), ""
        self.control.cursor_blink = False
        super().__init__(label, about, self.control)

    @property
    def value(self) -> str | None:
        return None if self.control.text == self._given else self.control.text

    def begin_with(self, text: str) -> None:
        self.control.text = printable(text)
        self._given = self.control.text

    def on_text_area_changed(self) -> None:
        self.post_message(Field.Changed())


def field_for(flag: Flag, value: str = "") -> Field:
    """Returns the field for one flag of `pbench run`."""
    if flag.is_switch:
        return ChoiceField(flag.name, flag.description, {"off": None, "on": True})
    if flag.choices:
        others = {choice: choice for choice in flag.choices if choice != flag.default}
        return ChoiceField(flag.name, flag.description, {flag.default or "off": None} | others)
    hint = flag.default or (f"{flag.metavar} …" if flag.repeatable else flag.metavar)
    is_path = flag.metavar.endswith(("PATH", "FILE", "DIR", "RUN"))
    return TextField(flag.name, flag.description, hint, value, several=flag.repeatable, is_path=is_path)


class _OfferList(OptionList):
    BINDINGS = [Binding("space", "select", show=False)]


class ModelField(Field):
    """Takes the names of models, with spaces between them, and lists those that match the one being typed.

    A word that is an address stands for a server: its models are listed, and names that are on no list go to it.
    """

    def __init__(self, label: str, about: str) -> None:
        self.control = text_input("", "looking for models…", select_on_focus=False)
        self.list = _OfferList(compact=True)
        self._offers: dict[str, Offer] = {SIMULATED_OFFER.name: SIMULATED_OFFER}
        self._shown: list[Offer] = []
        self._asked: tuple[str, ...] | None = None
        super().__init__(label, about, self.control, self.list)

    @property
    def value(self) -> list[dict[str, str]]:
        """Returns the settings that select each model."""
        words = self.control.value.split()
        server = {"api_base": address} if (address := next(filter(_is_address, words), None)) else {}
        models = []
        for name in dict.fromkeys(word for word in words if not _is_address(word)):
            offer = self._offers.get(name)
            is_placed = offer is not None and (offer is SIMULATED_OFFER or "api_base" in offer.settings)
            models.append(offer.settings if offer and is_placed else {"model_name": name, **server})
        return models

    @on(events.Mount)
    @on(Input.Changed)
    def _on_typing(self) -> None:
        # An address is asked only once it is whole, or each key would reach another host or port.
        addresses = tuple(filter(_is_address, self.control.value.split(" ")[:-1]))
        if addresses != self._asked:
            self._asked = addresses
            self._find_offers(addresses)
        self._list_offers()
        self.post_message(Field.Changed())

    @on(Input.Submitted)
    def _on_submitted(self, event: Input.Submitted) -> None:
        """Ends the word that is being typed, with the first match if it has one. A second Enter moves on."""
        if event.value[-1:].strip():
            event.stop()
            if self._sought and self._shown:
                self._toggle(self._shown[0])
            else:
                self._write(event.value.split())
        elif not self.value:
            self.show_mistake("No model is chosen. Type its name, or pick it from the list.")

    @on(OptionList.OptionSelected)
    def _on_pick(self, event: OptionList.OptionSelected) -> None:
        self._toggle(self._shown[event.option_index])

    @property
    def _sought(self) -> str:
        """Returns the word that is being typed, unless it is an address or a model's whole name."""
        word = self.control.value.rpartition(" ")[2]
        return "" if word in self._offers or _is_address(word) else word

    def _toggle(self, offer: Offer) -> None:
        words = self.control.value.removesuffix(self._sought).split()
        self._write([word for word in words if word != offer.name] if offer.name in words else [*words, offer.name])

    def _write(self, words: list[str]) -> None:
        self.control.value = "".join(f"{word} " for word in words)
        self.control.cursor_position = len(self.control.value)

    @work(exclusive=True)
    async def _find_offers(self, addresses: tuple[str, ...]) -> None:
        hosted = await to_thread(hosted_offers)
        self._set_offers(hosted, [offer for offer in self._offers.values() if "api_base" in offer.settings])
        self._set_offers(hosted, await local_offers(*addresses))
        self.control.placeholder = "type a name or a server's address, or pick below"
        if self.value:  # a name may be on a server that was just found
            self.post_message(Field.Changed())

    def _set_offers(self, hosted: list[Offer], local: list[Offer]) -> None:
        local = [replace(offer, name=_as_word(offer.name)) for offer in local]
        ready = [offer for offer in hosted if offer.is_ready]
        self._offers = {}
        for offer in (*local, *ready[: _MOST_SHOWN // 2], SIMULATED_OFFER, *hosted):
            self._offers.setdefault(offer.name, offer)
        self._list_offers()

    def _list_offers(self) -> None:
        sought, chosen = self._sought.lower(), self.control.value.split()
        matches = [offer for offer in self._offers.values() if sought in offer.name.lower()]
        at = self._shown[self.list.highlighted] if self.list.has_focus and self.list.highlighted is not None else None
        self._shown = sorted(matches, key=lambda offer: not offer.name.lower().startswith(sought))[:_MOST_SHOWN]
        self.list.set_options(_offer_line(offer, offer.name in chosen) for offer in self._shown)
        self.list.highlighted = self._shown.index(at) if at in self._shown else 0 if self._shown else None
        self.list.can_focus = bool(self._shown)


def _offer_line(offer: Offer, is_chosen: bool) -> Content:
    name = f"[{'x' if is_chosen else ' '}] {offer.name}".ljust(32)
    return Content.assemble(
        (name, "bold" if is_chosen else ""), "  ", (offer.about, "$text-warning" if offer.is_retired else "dim")
    )


def _as_word(name: str) -> str:
    """Returns what stands in the field for a server's name of a model, which may have spaces or escape codes."""
    return "_".join(one_line(name).split())


def _is_address(word: str) -> bool:
    return word.startswith(("http://", "https://"))
