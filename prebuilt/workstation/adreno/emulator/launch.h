// What machine.py, threads.c and a translated kernel share. machine.py declares the same structs.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;
typedef float f32;

enum { REGISTERS = 256, CONSTANTS = 1024, SLOTS = 32, UNUSED = 0xfc };
enum { NO_FAULT, OUTSIDE_GLOBAL, OUTSIDE_LOCAL, OUTSIDE_PRIVATE, OUTSIDE_REGISTERS, NEVER_ENDS, LEFT_THE_CODE };
enum { STARTING = -1, ENDED = -2 };

typedef struct { u64 start, size; } Span;
typedef struct { u8 *data; u32 width, height, pitch, is_half; } Image;

typedef struct {
  u32 full[REGISTERS];
  u16 half[REGISTERS];
  s64 barrier;  // the instruction at which it waits, or STARTING or ENDED
  u8 *private_memory;
} Thread;

typedef struct Launch Launch;
struct Launch {
  void (*run_thread)(Launch *, Thread *);
  double (*exp2)(double), (*log2)(double), (*sin)(double), (*cos)(double);
  u32 constants[CONSTANTS];
  u16 half_floats[CONSTANTS], half_integers[CONSTANTS];
  Image textures[SLOTS], images[SLOTS];
  u32 border[4];
  u32 total[3], group_size[3];
  u32 group_id_register, group_size_register, group_offset_register, local_id_register;
  u64 has_barrier, local_size, private_size, mapping_count, fuel_per_group;
  u64 first_group, end_group;  // the share of this core, counted along x, then y, then z
  Span *mappings;  // sorted
  Span *windows;   // for each instruction, the addresses at which its last mapping lets it start
  Thread *threads;
  u8 *local_memory, *private_memory;
  f32 *widened;  // room for the half textures as floats
  u64 fault, fault_place, fault_address;

  // threads.c fills in the rest.
  s64 fuel;
  void *(*find)(Launch *, Span *window, u64 address, u64 size, u64 place);
  void *(*fail)(Launch *, u64 fault, u64 address, u64 place);
  void (*write_texel)(Image *, u32 x, u32 y, f32, f32, f32, f32);
  u8 nowhere[1024];  // takes the access that faulted, so that a kernel needs no exit there
};
