"""For MkDocs: brings the README, and the files outside docs/ that pages link to, into the site.

So the same links work in the repository and on the site.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    pages = "".join(page.content_string for page in files.documentation_pages())
    for name in {"README.md", "CHANGELOG.md", "LICENSE", *re.findall(r"\]\(\.\./([^)#]+)", pages)}:
        if (ROOT / name).is_file():  # MkDocs reports a link to any other
            files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((?:\.\.|docs)/", "](", markdown)
