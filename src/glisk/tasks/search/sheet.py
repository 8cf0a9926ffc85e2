"""A page of thumbnails. It is one file, which runs and fetches nothing."""

import base64
import contextlib
import io
from collections.abc import Sequence

import jinja2

from glisk.errors import InputError
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.tasks.search.results import SearchResult
from glisk.tasks.search.thumbnails import picture_of

SIDE = 360
OPENING = "<!doctype html>\n"
TEMPLATE = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
  :root { color-scheme: light dark; font: 16px/1.4 system-ui; overflow-wrap: anywhere; }
  main { display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr)); }
  figure { margin: 0; }
  img { width: 100%; height: 14rem; object-fit: contain; background: #8882; }
</style>
<h1>{{ title }}</h1>
<main>
{% for result, thumbnail in results %}<figure>
  {% if thumbnail %}<img alt="" src="data:image/jpeg;base64,{{ thumbnail }}">{% endif %}
  <figcaption><b>{{ result.place }}</b> {{ "%.2f" % result.score }}
  <p>{{ result.snippet or "" }}</p></figcaption>
</figure>
{% else %}<p>Nothing was found.</p>
{% endfor %}</main>
"""


def sheet(title: str, results: Sequence[SearchResult], limits: MediaLimits) -> bytes:
    template = jinja2.Environment(autoescape=True).from_string(OPENING + TEMPLATE)
    shown = [(result, _thumbnail(result, limits)) for result in results]
    return template.render(title=title, results=shown).encode(errors="replace")


def _thumbnail(result: SearchResult, limits: MediaLimits) -> str | None:
    with contextlib.suppress(InputError):  # Its name still says what was found.
        if result.path and (picture := picture_of(result, Blob(result.path), limits, SIDE)):
            picture.thumbnail((SIDE, SIDE))
            content = io.BytesIO()
            picture.save(content, "JPEG", quality=80)
            return base64.b64encode(content.getvalue()).decode()
    return None
