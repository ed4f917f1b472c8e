"""Templates whose loops are rewritten, against plain Jinja."""

import pytest
from jinja2 import Environment

from kvrouter.prompt import loops
from kvrouter.prompt.template import Template

JINJA = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
ALL = "{{ loop.index }},{{ loop.index0 }},{{ loop.first }},{{ loop.last }},{{ loop.length }};"
REWRITTEN = [
    f"{{% for row in rows %}}{ALL}{{% endfor %}}",
    f"{{% for row in rows %}}{{% for cell in row %}}{ALL}{{% else %}}{ALL}{{% endfor %}}{ALL}{{% endfor %}}",
    "{% for row in rows %}{% for cell in row[loop.index0:] %}{{ loop.last }}{% endfor %}{% endfor %}",
    "{% for row in rows %}{% for cell in row %}{{ cell }}{% endfor %}{{ loop.index }}{% endfor %}",
    f"{{% for key, value in dict(a=1, b=2).items() %}}{{{{ key }}}}{{{{ value }}}}{ALL}{{% endfor %}}",
    f"{{% for row in rows | select %}}{ALL}{{% endfor %}}{{% for x in missing %}}{ALL}{{% endfor %}}",
    f"{{% for row in rows %}}{{% if not row %}}{{% continue %}}{{% endif %}}{ALL}{{% endfor %}}",
    f"{{% for row in rows %}}{{% macro show() %}}{ALL}{{% endmacro %}}{{{{ show() }}}}{{% endfor %}}",
    "{% for row in rows %}{{ -loop.index * 2 }}{{ not loop.last }}{{ loop.first == false }}{% endfor %}",
]
LEFT_ALONE = [
    f"{{% for row in rows if row %}}{ALL}{{% endfor %}}",
    f"{{% for row in rows %}}{{{{ loop.previtem }}}}{ALL}{{% endfor %}}",
    f"{{% for row in rows %}}{{% set outer = loop %}}{{{{ outer.last }}}}{ALL}{{% endfor %}}",
    f"{{% for row in rows recursive %}}{ALL}{{{{ loop(row) if row is iterable }}}}{{% endfor %}}",
    "{% for row in rows %}{{ loop['index'] }}{% endfor %}",
]


@pytest.mark.parametrize("text", REWRITTEN + LEFT_ALONE)
def test_a_template_renders_as_in_plain_jinja(text):
    assert (loops.FILTER in repr(loops.with_counters(JINJA.parse(text)))) == (text in REWRITTEN)
    for rows in ([], [[1]], [[1, 2, 3], [], [4, 5]]):
        assert Template(text).render({"rows": rows}) == JINJA.from_string(text).render(rows=rows)
