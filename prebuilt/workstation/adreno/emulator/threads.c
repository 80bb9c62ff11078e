// Runs a translated kernel for every thread of some work groups of a launch. The first function is the entry.

typedef f32 Floats __attribute__((ext_vector_type(4), aligned(1)));
typedef __fp16 Halves __attribute__((ext_vector_type(4), aligned(1)));

static void *fail(Launch *, u64, u64, u64);
static void *find(Launch *, Span *, u64, u64, u64);
static void write_texel(Image *, u32, u32, f32, f32, f32, f32);
static void widen_textures(Launch *);
static void run_group(Launch *, const u32 *);

void run_launch(Launch *launch) {
  launch->fail = fail, launch->find = find, launch->write_texel = write_texel;
  widen_textures(launch);
  const u32 *size = launch->group_size, *total = launch->total;
  u64 width = (total[0] + size[0] - 1) / size[0], height = (total[1] + size[1] - 1) / size[1];
  for (u64 group = launch->first_group; group < launch->end_group && !launch->fault; group++)
    run_group(launch, (u32[]){group % width, group / width % height, group / width / height});
}

static void set_three(Thread *thread, u32 first, const u32 *values) {
  if (first < UNUSED)
    for (int axis = 0; axis < 3; axis++) thread->full[first + axis] = values[axis];
}

// Each thread runs to its first barrier, then each to its next, until all have ended.
// With no barrier nothing has to be kept, and one Thread serves them all.
static void run_group(Launch *launch, const u32 *group) {
  u32 offset[3], size[3];
  for (int axis = 0; axis < 3; axis++) {
    offset[axis] = group[axis] * launch->group_size[axis];
    u32 left = launch->total[axis] - offset[axis];  // OpenCL's last group may be a part of one
    size[axis] = left < launch->group_size[axis] ? left : launch->group_size[axis];
  }
  launch->fuel = launch->fuel_per_group;
  u64 kept = 0;
  for (u32 z = 0; z < size[2]; z++)
    for (u32 y = 0; y < size[1]; y++)
      for (u32 x = 0; x < size[0] && !launch->fault; x++) {
        Thread *thread = &launch->threads[kept];
        thread->barrier = STARTING;
        thread->private_memory = launch->private_memory + kept * launch->private_size;
        set_three(thread, launch->group_size_register, launch->group_size);
        set_three(thread, launch->group_offset_register, offset);
        set_three(thread, launch->group_id_register, group);
        set_three(thread, launch->local_id_register, (u32[]){x, y, z});
        launch->run_thread(launch, thread);
        kept += launch->has_barrier;
      }
  for (u64 waiting = kept; waiting;) {
    waiting = 0;
    for (Thread *thread = launch->threads; thread < launch->threads + kept && !launch->fault; thread++)
      if (thread->barrier != ENDED) launch->run_thread(launch, thread), waiting++;
  }
}

// The first fault is the one to report. With no fuel, the thread stops at its next loop or barrier.
static void *fail(Launch *launch, u64 fault, u64 address, u64 place) {
  if (!launch->fault) launch->fault = fault, launch->fault_address = address, launch->fault_place = place;
  launch->fuel = 0;
  return launch->nowhere;
}

static void *find(Launch *launch, Span *window, u64 address, u64 size, u64 place) {
  u64 low = 0, high = launch->mapping_count;
  while (high - low > 1) {
    u64 middle = (low + high) / 2;
    if (launch->mappings[middle].start <= address) low = middle;
    else high = middle;
  }
  *window = (Span){launch->mappings[low].start, launch->mappings[low].size - size + 1};
  return address - window->start < window->size ? (void *)address : fail(launch, OUTSIDE_GLOBAL, address, place);
}

static void write_texel(Image *image, u32 x, u32 y, f32 r, f32 g, f32 b, f32 a) {
  if (x >= image->width || y >= image->height) return;
  u8 *row = image->data + (u64)y * image->pitch;
  Floats value = {r, g, b, a};
  if (image->is_half) ((Halves *)row)[x] = __builtin_convertvector(value, Halves);
  else ((Floats *)row)[x] = value;
}

// A convolution reads each texel many times, so converting them all first is the cheaper way.
static void widen_textures(Launch *launch) {
  Floats *next = (Floats *)launch->widened;
  for (Image *texture = launch->textures; texture < launch->textures + SLOTS; texture++) {
    if (!texture->is_half) continue;
    u8 *first = (u8 *)next;
    for (u64 y = 0; y < texture->height; y++)
      for (u64 x = 0; x < texture->width; x++)
        *next++ = __builtin_convertvector(((Halves *)(texture->data + y * texture->pitch))[x], Floats);
    texture->data = first, texture->pitch = texture->width * sizeof(Floats);
  }
}
