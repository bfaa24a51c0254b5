"""Templates that together cover every Jinja feature that gallop supports."""

EXPRESSIONS = r"""
s, quotes, numbers, d, nothing, missing
[missing], (), (1,), (1, 2,), {1: 2, 'a': (3, 4),}, 'a' "b", 1_000, 1e3, 2.5E-3
'\x41\u00e9\U0001F600\101\'\"\\\t'
1 + 2 * 3 - 4, 7 // 2, -7 // 2, 7 % -3, -7 % 3, 7 / 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2, -2 ** 2
7.5 // 2, -7.5 % 2, 1 + true, - - 1, +1, 1 ~ 2 * 3, 'ab' * 2, 2 * [1], [1] + [2], 'x' * -1
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, true == 1, [1] == (1,), {'a': 1} == {'a': 1.0}, 'a' < 'b'
[1, 2] < [1, 3], [1] <= [1, 0], missing == missing, nothing == missing, none != 0
'ö' in s, 'z' not in s, 2 in xs, 'b' in d, 1 in missing, not 1 in xs, '' in ''
0 or '' or 'x', 1 and [] and 2, not not s, 1 if 0 else 2 if 0 else 3, (1 if false) is defined
s[2], s[-1], s[99], s[2:5], s[::-1], s[-3:], s[:-30], s[5:1:-2], xs[1::2], xs[:], xs[9:], xs.0
d.c.y, d['c']['y'], d['items'], d.items() | list, d.nope, nothing.x, people.0.pet.kind
d.keys() | list, d.values() | list, d.get('b'), d.get('x'), d.get('x', 5), d.copy(), wide.k77
'yes' if d.c['items'] else 'no', d.c.items is callable, dict(a=1), dict(d, b=2), dict([(1, 2)])
s.strip(), s.lstrip(), s.rstrip('\n😀 '), s.startswith('  H'), s.endswith(('x', '\n'))
s.split(), s.split('l'), s.split(None, 1), s.split('l', maxsplit=1), ''.split(), ''.split(',')
s.rsplit('l', 1), s.rsplit(None, 2), 'aaa'.rsplit('aa'), s.partition(', '), s.rpartition('l')
s.partition('#'), s.rpartition('#'), s.removeprefix('  '), s.removesuffix('x')
'a\r\nb\n\nc\x0bd\n'.splitlines(), 'a\r\nb'.splitlines(true), '-'.join('abc')
s.replace('l', 'LL'), s.replace('l', '', 1), 'ab'.replace('', '-'), 'ab'.replace('', '-', 2)
s.find('l'), s.find('l', 6), s.find('l', -3), s.rfind('l'), s.rfind('#'), s.count('l')
s.upper(), s.lower(), s.title(), 'hELLO wo'.capitalize(), s | title, "it's (a)" | title
'12'.isdigit(), ''.isdigit(), ' \n'.isspace(), 'é'.isalpha(), 'a1'.isalnum(), 'a1'.islower()
'{} {{}} {}'.format(1, s), '{1}{0}{x}'.format('a', 'b', x=none)
'%s=%r %d%%' % ('a', 'b', 3), '%05.2f' % 3.14159, '%s' % [1], '%03d-%s' | format(7, 'x')
d | tojson, quotes | tojson, numbers | tojson, (1, 2) | tojson, {1: 2, none: 3} | tojson
d | tojson(indent=2), d | tojson(indent='\t', sort_keys=true), [] | tojson(indent=4)
[s, quotes] | tojson(ensure_ascii=true), d | tojson(separators=(',', ':')), xs | tojson(indent=0)
s | length, d | count, missing | length, s | trim, 'xax' | trim('x'), nothing | trim, 5 | string
missing | default('a'), '' | d('b', true), nothing | default(1), missing | default
xs | join(', '), people | join('/', attribute='name'), 'ab' | list, d | list, d | items | list
xs | first, xs | last, [] | first, 'ab' | last, xs | reverse | list, 'ab' | reverse
people | map(attribute='pet.kind') | list, people | map(attribute='admin', default=0) | list
['a', 'B'] | map('upper') | list, ['a'] | map('replace', 'a', 'b') | list, none | map('d') | list
xs | select('odd') | list, xs | reject('>', 1) | list, [0, 1, ''] | select | list
people | selectattr('age', 'equalto', 30) | map(attribute='name') | list
people | rejectattr('admin') | list | length, people | selectattr('name', 'in', ['bo']) | first
'a generator is true' if [] | select else 'false'
xs | sort, xs | sort(reverse=true), people | sort(attribute='name') | map(attribute='name') | list
people | sort(true, attribute='age') | join(attribute='name'), ['b', 'A', 'a'] | sort(false, true)
d | dictsort, {'a': 2, 'b': 1} | dictsort(by='value'), wide | dictsort(reverse=true) | first
xs | unique | list, ['a', 'A'] | unique | list, xs | min, xs | max, people | max(attribute='age')
xs | sum, people | sum('age', 1), '12' | int, ' 1.9 ' | int, 'x' | int(5), -2.7 | int, 3 | float
'1e2' | float, none | int, -3 | abs, -1.5 | abs, 2.5 | round, 2.675 | round(2), 7 | round
2.1 | round(0, 'ceil'), 2.19 | round(1, 'floor'), namespace(a=1) | attr('a')
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('>', first=true)
'<' + quotes[2] | safe + '&', '<' ~ '>' | safe, quotes[3] | e, '<' | safe | escape
range(3) | list, range(1, 8, 3) | list, range(5, 0, -2) | list, range(0) | list
1 is odd, 4 is divisibleby 2, 1 is not even, 1 is in xs, none is sameas none, 0 is sameas false
2 is gt 1, 2 is le(1), 'a' is lower, 'a' is upper, 1 is eq 1 and 2 is ne 2, 1 is true
strftime_now('%Y-%m %%') | length, strftime_now is defined
""".strip().splitlines()

STATEMENTS = [
    "{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, "
    "loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ loop.index }}/{{ loop.length }}{% else %}none{% endfor %}",
    "{% for x in missing %}x{% else %}none{% endfor %}{% for c in 'é😀' %}{{ c }},{% endfor %}",
    "{% for k, (a, b) in [(1, (2, 3))] %}{{ k, a, b }}{% endfor %}{{ k }}",
    "{% for x in xs %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}"
    "{{ x }}{% endfor %}",
    "{% for a in xs %}{% for b in xs %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set v = 0 %}{% for x in xs %}{{ v }}{% set v = v + x %}{{ v }}{% endfor %}{{ v }}",
    "{% if true %}{% set v = 1 %}{% endif %}{{ v }}{% set a, b = 1, 2 %}{{ b }}",
    "{% set ns = namespace(t='', l=[]) %}{% for x in xs %}{% set ns.t = ns.t ~ x %}"
    "{% set ns.l = ns.l + [x] %}{% endfor %}{{ ns.t, ns.l }}",
    "{% set a = 'x' ~ 'y' %}{% set b = a ~ '1' %}{% set c = a ~ '2' %}{{ a, b, c, b ~ b }}",
    "{% set a = [0] %}{% set b = a + [1] %}{% set c = a + [2] %}{{ a, b, c, b[:1] + [3], b }}",
    "{% set v | upper | trim %} a {{ 1 }} {% endset %}[{{ v }}]{% filter upper %}a{% endfilter %}",
    "{% macro m(a, b=a ~ '!', c=2) %}{{ a, b, c, late }}{% endmacro %}{% set late = 1 %}"
    "{{ m(1) }}{{ m(1, c=3) }}{{ m() }}{{ m(b=0, a=5) | length }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(20) }}",
    "{% macro m() %}{{ x }}{% endmacro %}{% for x in xs %}[{{ m() }}]{% endfor %}",
    "{% macro m(a) %}<{{ caller(a) }}>{% endmacro %}{% call(v) m(1) %}{{ v }}!{% endcall %}",
    "{% with s = 1, b = s %}{{ s, b }}{% endwith %}{{ s }}",
    "{% generation %}a{% set v = 1 %}{% endgeneration %}{{ v }}",
    "{% raw %}\n{{ x }}{% if %}\n  {% endraw %}\n a {%- raw -%} b {%- endraw -%} c",
    "{{ {'a': {'b': 1}} }}{{ '}}' }}{# {{ #} { } a\r\nb\rc\n\n",
]
