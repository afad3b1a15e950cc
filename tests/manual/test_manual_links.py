"""Every link in the manual leads somewhere, and every page can be found."""

import re
from itertools import pairwise

import pytest
from manual_pages import PAGES, ROOT, tokens


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    targets = (each.attrs.get("href") or each.attrs.get("src") for each in inline)
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """Those that GitHub and JupyterLab both make. The latter only turns spaces into hyphens."""
    headings = (text for tag, text in pairwise(tokens(page)) if tag.type == "heading_open")
    return {x.content.replace(" ", "-") for x in headings if re.fullmatch("[a-z0-9 -]+", x.content)}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {link.partition("#")[0] for link in links("README.md")}
