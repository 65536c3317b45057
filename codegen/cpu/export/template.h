/* {{ mark }}. Another export under the same name replaces this file.
 *
{% block subject %}{% endblock %}
 * target    {{ quoted(target.name) }}: Linux on {{ target.arch }}
 * needs     {{ (needs | join(" ") or "no extension") | wordwrap(84, wrapstring="\n *           ") }}
 *
 * Link with {{ name }}.o -lm -lpthread.
 *
{% set width = tensors | map("first") | map("length") | max %}
{% for identifier, tensor in tensors %}
 * {{ identifier.ljust(width) }}  {{ tensor.dtype }} {{ tensor.shape | list }}{{ ", constant" if tensor.constant else "" }}: {{ quoted(tensor.name) }}
{% endfor %}
 *
 * Each tensor is dense and row-major, and aligned as its element type is; on 64 bytes it is fastest.
{% set types = tensors | map("last") | map(attribute="dtype") | list %}
{% if "float16" in types %}
 * A float16 is passed as its IEEE 754 bits.
{% endif %}
{% if "bool" in types %}
 * A bool is passed as a byte that is 0 or 1.
{% endif %}
 * Inputs may overlap each other. What a call writes may overlap no other argument.
 *
 * Any threads may call at once, and so may the child of a fork. A call uses under 128 KiB of stack
 * for its buffers, and scratch that the first call allocates and later ones reuse.
 */
#ifndef METASCHEDULE_H_{{ name }}
#define METASCHEDULE_H_{{ name }}

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef METASCHEDULE_OK
/* What a call returns. With any of these but the first, it has written nothing. */
#define METASCHEDULE_OK {{ statuses.OK }}
#define METASCHEDULE_NULL_POINTER {{ statuses.NULL_POINTER }} /* an argument is null */
#define METASCHEDULE_NO_MEMORY {{ statuses.NO_MEMORY }} /* the scratch could not be allocated */
#define METASCHEDULE_WRONG_PROCESSOR {{ statuses.WRONG_PROCESSOR }} /* it lacks something that the kernel needs */
#define METASCHEDULE_OVERLAP {{ statuses.OVERLAP }} /* an output overlaps another argument */

/* All exported kernels share one pool, with a thread for each processor that the first caller may
 * use within its container's CPU quota, or as few as the environment's METASCHEDULE_THREADS then
 * says. This limits later calls to `threads` of those, the caller's own among them; 0 lifts the
 * limit. */
void metaschedule_limit_threads(int threads);
#endif

/* An index that is read from a tensor counts from the end if it is negative. A call returns this if
 * one is out of range; it has then stayed within its buffers, but its results are meaningless. */
#ifndef METASCHEDULE_BAD_INDEX
#define METASCHEDULE_BAD_INDEX {{ statuses.BAD_INDEX }}
#endif

{% block functions %}{% endblock %}
#ifdef __cplusplus
}
#endif

#endif
