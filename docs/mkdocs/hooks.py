"""The pages link to files of the repository, which the built site does not have."""

import re

LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./([^)]+)\)")


def on_page_markdown(markdown, **_):
    """Turn each such link into its text and the file's path."""
    return LINK_OUT_OF_DOCS.sub(r"\1 (`\2` in the repository)", markdown)
