// What tinygrad's kernels use of OpenCL, as C. Macros, because the first function is the entry.

typedef _Bool bool;
typedef __fp16 half;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
#define LANES(type, n) typedef type type##n __attribute__((aligned(1), ext_vector_type(n)));
#define VECTORS(type) LANES(type, 2) LANES(type, 3) LANES(type, 4) LANES(type, 8) LANES(type, 16)
VECTORS(float) VECTORS(half) VECTORS(char) VECTORS(uchar) VECTORS(short) VECTORS(ushort)
VECTORS(int) VECTORS(uint) VECTORS(long) VECTORS(ulong)
#define VECTOR(type, ...) ((type){__VA_ARGS__})

#define __global
#define __local
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define exp2(x) ((float)math[0](x))
#define log2(x) ((float)math[1](x))
#define sin(x) ((float)math[2](x))
#define sqrt(x) __builtin_sqrtf(x)
#define trunc(x) __builtin_truncf(x)
#define max(a, b) ({ __auto_type l = a + 0; __auto_type r = b + 0; l > r ? l : r; })

#define GROUPS(axis) for (int group##axis = 0; group##axis * size[axis] < total[axis]; group##axis++)
#define ITEMS(axis) for (int item##axis = 0; item##axis < size[axis] && get_global_id(axis) < total[axis]; item##axis++)
#define EACH_GROUP GROUPS(2) GROUPS(1) GROUPS(0)
#define EACH_ITEM ITEMS(2) ITEMS(1) ITEMS(0)
#define get_global_id(axis) (group##axis * size[axis] + item##axis)
#define get_group_id(axis) group##axis
#define get_local_id(axis) item##axis
#define barrier(fence) if (++passed > phase) continue

typedef struct { char *data; long width, height, pitch, is_half; } image;
#define INSIDE(i, p) ((ulong)p.x < i.width && (ulong)p.y < i.height)
#define TEXEL(type, i, p) ((type *)(i.data + p.y * i.pitch))[p.x]
#define read_imagef(i, sampler, ...) ({ int2 p = __VA_ARGS__; !INSIDE(i, p) ? (float4){0, 0, 0, 0} : \
  i.is_half ? __builtin_convertvector(TEXEL(half4, i, p), float4) : TEXEL(float4, i, p); })
#define write_imagef(i, ...) ({ struct { int2 p; float4 v; } w = {__VA_ARGS__}; if (INSIDE(i, w.p)) { \
  if (i.is_half) TEXEL(half4, i, w.p) = __builtin_convertvector(w.v, half4); \
  else TEXEL(float4, i, w.p) = w.v; } })
