{% extends "template.h" %}
{% block subject %}
 * workload  {{ quoted(workload.name) }}
 * key       {{ workload.key }}
{% endblock %}
{% block functions %}
{% for function in functions %}
{% set scratch = code.scratch[function.entry] %}
{% if loop.first %}
/* Computes the outputs{{ ", and does the work on the constants anew each time" if workload.constants else "" }}.
{% elif loop.last %}
/* Computes the outputs from a block that {{ name }}_pack has filled, which it only reads.
{% else %}
#define {{ name }}_PACKED_BYTES {{ code.packed_bytes }}

/* Fills a block of that size, aligned on 8 bytes or better on 64, after which the constants are not
 * needed. The block holds no address, so it may be copied or stored, but it suits only this export.
{% endif %}
 * Scratch: {{ scratch.shared }} bytes, and {{ scratch.own }} for each thread. */
{{ function }};

{% endfor %}
{% endblock %}
