{% extends "template.h" %}
{% block subject %}
 * model     {{ quoted(title) }}
 * weights   {{ name }}.weights, of {{ file_bytes }} bytes
{% endblock %}
{% block functions %}
#ifndef METASCHEDULE_UNREADABLE_WEIGHTS
#define METASCHEDULE_UNREADABLE_WEIGHTS {{ statuses.UNREADABLE_WEIGHTS }} /* the file is missing or cannot be read; see errno */
#define METASCHEDULE_TRUNCATED_WEIGHTS {{ statuses.TRUNCATED_WEIGHTS }} /* it ends too soon */
#define METASCHEDULE_WRONG_WEIGHTS {{ statuses.WRONG_WEIGHTS }} /* it is not this export's, or it is damaged */
#endif

typedef struct {{ name }}_weights {{ name }}_weights;

/* Reads and checks the file at `path`, and packs its weights into {{ code.packed_bytes }} bytes of new memory.
 * Unless it returns METASCHEDULE_OK, `*weights` is null. */
int {{ name }}_load(const char *path, {{ name }}_weights **weights);

/* Computes the model's outputs. It only reads the weights, so threads may share them.
 * Scratch: {{ code.scratch[run.entry].shared }} bytes, and {{ code.scratch[run.entry].own }} for each thread. */
{{ run }};

/* Frees weights that no call is using. They may be null. */
void {{ name }}_free({{ name }}_weights *weights);

{% endblock %}
