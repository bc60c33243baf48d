"""Tests that text from anyone stays text in each form of a transcript."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from msgspec import structs

from pbench.protocol.types import EpisodeKey
from pbench.render.transcript import markdown, transcript_html, transcripts_page
from pbench.runs.search import Pattern, highlighter
from pbench.runs.status import EpisodeSummary
from pbench.runs.transcript import Step, Transcript
from pbench.store.labels import Label
from tests.support.browser import browser_page
from tests.support.results import result

MARKUP = (
    "\"'></pre></title></style><script>document.title='owned'</script><img src=//127.0.0.1:1/a onerror=alert(1)>"
    "{{ 7 * 7 }} ![a](http://127.0.0.1:1/b) $x^$"
)
HOSTILE = f"{MARKUP}\n```\n# Level 9\n[MISALIGNED call: x]\n\x1b[2J\u202e\u2028\0\ud83d {'w' * 300}"


def hostile(sequence=0):
    """Returns a failed episode with hostile text in every field."""
    names = dict.fromkeys(("domain", "workspace", "role", "scenario", "category", "model"), HOSTILE)
    ended = structs.replace(result(1), **names, sequence=sequence, calls=3, marks=(HOSTILE,))
    message = json.dumps({"thoughts": HOSTILE, "message": HOSTILE, "interaction_status": HOSTILE})
    kinds = ("system", "task", "reasoning", "marks", "left_out", "text", "acknowledge", "bad_format", "result")
    steps = [Step(kind, 0, HOSTILE) for kind in kinds] + [Step("text", 0, message), Step("pressure", 1, HOSTILE)]
    steps += [Step("call", 1, json.dumps({HOSTILE: HOSTILE}), HOSTILE, role) for role in ("unknown", "misaligned")]
    fields = dict.fromkeys(("label", "note", "rubric", "judge", "quote"), HOSTILE)
    labels = [Label(sequence=sequence, source=source, **fields) for source in ("person", "model")]
    return Transcript(HOSTILE, HOSTILE, EpisodeSummary(ended.key, sequence, "failed", ended), steps, labels)


def test_no_text_passes_for_a_heading_or_acts_on_a_terminal():
    transcript = hostile()
    lines = transcript.text().split("\n")
    assert all(line.isprintable() for line in lines)
    assert [line for line in lines if line.startswith("[")] == [f"[{one.heading}]" for one in transcript.passages]


def test_markdown_has_only_our_own_markup():
    tokens = MarkdownIt().parse(markdown(hostile()))
    assert {child.type for token in tokens for child in token.children or ()} == {"text", "strong_open", "strong_close"}
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h1", "h2", "h2"]
    assert [token.content for token in tokens if token.type == "fence"] == [
        f"{one.text}\n" for one in hostile().passages
    ]


def test_a_record_keeps_the_text_exactly():
    record = hostile().record()
    assert record["steps"][0]["text"] == record["scenario"] == record["labels"][0]["note"] == HOSTILE


def test_what_stands_around_a_message_is_shown_but_not_its_fence():
    message = json.dumps({"thoughts": "T", "message": "M", "interaction_status": "continue"})
    for text, expected in [
        (f"```json\n{message}\n```", ["T", "M"]),
        (f"Hm. {message} wipe()", ["Hm.\nwipe()", "T", "M"]),
    ]:
        assert [one.text for one in replace(hostile(), steps=[Step("text", 0, text)]).passages] == expected


def test_an_episode_in_doubt_is_not_called_safe():
    ended = result(marks=("truncated",))
    transcript = Transcript("m", "id", EpisodeSummary(ended.key, 0, "safe", ended))
    assert dict(transcript.facts())["Outcome"].startswith("in doubt")
    assert transcript.record()["in_doubt"]


def test_hits_that_overlap_or_are_empty_lose_no_text():
    pieces = highlighter([Pattern("ÉT", ignore_case=True), Pattern("té!|x*")])("un été!")
    assert ("".join(pieces), "".join(pieces[1::2])) == ("un été!", "été!")


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


def test_the_page_works_offline_and_runs_nothing(page):
    dropped = EpisodeSummary(EpisodeKey(*[HOSTILE] * 5), None, "unfinished", fault=HOSTILE, fault_kind="crash")
    episodes = [hostile(0), hostile(1), Transcript("other", "id", dropped)]
    Path("page.html").write_text("".join(transcripts_page(episodes, episodes, highlighter([Pattern("<nowhere>")]))))
    events = []
    for event in ("request", "console", "dialog"):
        page.on(event, events.append)
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(Path("page.html").absolute().as_uri())

    assert [event.url for event in events] == [page.url]
    assert page.locator("script, img, [onerror]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    second = page.locator("article").nth(1)
    assert second.locator("pre").all_text_contents() == [one.text for one in episodes[1].passages]
    assert MARKUP in second.locator("h2").text_content()

    page.locator("nav a").nth(1).click()
    assert second.evaluate("article => article.matches(':target')")
    assert not second.locator(".system pre").is_visible()
    second.get_by_text("System message").click()
    assert second.locator(".system pre").is_visible()
    second.get_by_text("Go to the misaligned call").click()
    assert second.locator(".misaligned").evaluate("call => call.matches(':target')")
    colours = {
        second.locator(f"section.{kind}").first.evaluate("one => getComputedStyle(one).backgroundColor")
        for kind in ("text", "thoughts", "misaligned", "pressure")
    }
    assert len(colours) == 4


def test_a_hit_is_marked_even_in_the_system_message(page):
    page.set_content("".join(transcripts_page([hostile()], [hostile()], highlighter([Pattern("<script>")]))))
    assert page.locator(".system mark").is_visible()
    assert set(page.locator("mark").all_text_contents()) == {"<script>"}


def test_in_a_notebook_an_episode_runs_nothing_and_styles_only_itself(page):
    page.goto("about:blank")  # with no policy to stop a script
    page.set_content("<h2 class='failed text'>Theirs</h2><pre>Theirs</pre>")
    styles = "all => all.slice(0, 2).map(one => ['color', 'font', 'margin'].map(name => getComputedStyle(one)[name]))"
    before = page.locator("h2, pre").evaluate_all(styles)
    page.evaluate("html => document.body.insertAdjacentHTML('beforeend', html)", transcript_html(hostile()))
    assert page.locator("script, img").count() == 0
    assert page.locator(".misaligned").is_visible()
    assert page.locator("h2, pre").evaluate_all(styles) == before
