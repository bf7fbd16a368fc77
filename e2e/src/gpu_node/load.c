// The workloads of the isolation benchmark and of the device plugin's tests. Most print one number.
//
//   load loader SECONDS       steps a second of a loop like a data loader's
//   load spin SECONDS         the share of the machine that four threads for each CPU get
//   load await-change SECONDS the Unix time at which the CPUs that it may use change
//   load grab MIB             the seconds that it takes to allocate so much, as fast as it can
//   load linger MIB           the same, and it keeps it for three seconds
//   load hold MIB             the same, in two processes of half as much, which then keep it for ever
//   load grow MIB RATE        the MiB a second at which it allocated so much, at most RATE. It keeps it.
//   load threads COUNT        how many of so many threads it could start. It keeps trying for the rest.
//   load look-up COUNT        the seconds that it takes to look for so many files that do not exist
//   load make-files COUNT     the seconds that it takes to make so many empty files
//   load read SECONDS THREADS  MiB a second at which they read a file from the disk, after a warm-up
//   load write SECONDS THREADS the same, for saving files one after another and waiting for the disk
//   load train FILE           trains for ever, and adds each step's time on the GPU to the file
//   load pester ADDRESS PART  works for ever, and costs the trainer there that part of its own CPU time
//
// On SIGTERM each exits with 0.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>

static double seconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

// About 2 ms at 3 GHz. It is a fixed amount of work, so that a busy sibling thread shows too.
static void work(void) {
  unsigned long state = 1;
  for (int i = 0; i < 1500000; i++) {
    state = state * 6364136223846793005UL + 1;
    __asm__ volatile("" : "+r"(state));
  }
}

static void *work_for_ever(void *unused) {
  for (;;) work();
  return unused;
}

static double loader(double duration) {
  double start = seconds(CLOCK_MONOTONIC), steps = 0;
  for (; seconds(CLOCK_MONOTONIC) - start < duration; steps++) {
    work();
    usleep(500);
  }
  return steps / (seconds(CLOCK_MONOTONIC) - start);
}

static double spin(double duration) {
  long cpus = get_nprocs();
  pthread_t thread;
  for (long i = 0; i < 4 * cpus; i++) pthread_create(&thread, NULL, work_for_ever, NULL);
  double start = seconds(CLOCK_MONOTONIC), used = seconds(CLOCK_PROCESS_CPUTIME_ID);
  usleep(duration * 1e6);
  return (seconds(CLOCK_PROCESS_CPUTIME_ID) - used) / (seconds(CLOCK_MONOTONIC) - start) / cpus;
}

static double await_change(double patience) {
  cpu_set_t before, now;
  sched_getaffinity(0, sizeof before, &before);
  for (double start = seconds(CLOCK_MONOTONIC); seconds(CLOCK_MONOTONIC) - start < patience; usleep(5000)) {
    sched_getaffinity(0, sizeof now, &now);
    if (!CPU_EQUAL(&before, &now)) return seconds(CLOCK_REALTIME);
  }
  fputs("the CPUs did not change\n", stderr);
  exit(1);
}

static double allocate(double mebibytes, double rate) {
  double start = seconds(CLOCK_MONOTONIC);
  size_t size = mebibytes * (1 << 20);
  volatile char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) exit(1);
  // Time that it loses is not made up for.
  for (size_t step = 0; step < size; step += 8 << 20) {
    double due = seconds(CLOCK_MONOTONIC) + 8 / rate;
    for (size_t at = step; at < size && at < step + (8 << 20); at += 4096) memory[at] = 1;
    double early = due - seconds(CLOCK_MONOTONIC);
    if (early > 0) usleep(early * 1e6);
  }
  return seconds(CLOCK_MONOTONIC) - start;
}

static double grab(double mebibytes) { return allocate(mebibytes, 1e9); }

static double linger(double mebibytes) {
  double seconds = grab(mebibytes);
  sleep(3);
  return seconds;
}

static void say(double number) {
  printf("%f\n", number);
  fflush(stdout);
}

static void *wait_for_ever(void *unused) {
  for (;;) pause();
  return unused;
}

static double threads(double count) {
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 1 << 17);
  pthread_t thread;
  for (int started = 0;; sleep(1)) {
    while (started < count && !pthread_create(&thread, &small, wait_for_ever, NULL)) started++;
    say(started);
  }
}

static double each_name(double count, int flags) {
  double start = seconds(CLOCK_MONOTONIC);
  for (long i = 0; i < count; i++) {
    char name[32];
    sprintf(name, "file-%ld", i);
    close(open(name, flags, 0644));
  }
  return seconds(CLOCK_MONOTONIC) - start;
}

static double look_up(double count) { return each_name(count, O_RDONLY); }
static double make_files(double count) { return each_name(count, O_CREAT); }

// The kernel kills the largest process, so several small ones outlive a GPU pod's one.
static double hold(double mebibytes) {
  int channel[2];
  double taken;
  if (pipe(channel)) exit(1);
  if (fork() == 0) {
    taken = grab(mebibytes / 2);
    if (write(channel[1], &taken, sizeof taken) < 0) exit(1);
  } else {
    double own = grab(mebibytes / 2);
    if (read(channel[0], &taken, sizeof taken) < 0) exit(1);
    say(own + taken);
  }
  for (;;) pause();
}

enum { BLOCK = 1 << 18, FILE_BLOCKS = 256, WARM_UP_SECONDS = 2 };
static _Atomic long blocks_done;

static char *new_block(void) { return memset(aligned_alloc(4096, BLOCK), 1, BLOCK); }

static void save(const char *name, char *block, int blocks) {
  int file = open(name, O_WRONLY | O_CREAT | O_TRUNC, 0644);
  for (int i = 0; i < blocks; i++) {
    if (write(file, block, BLOCK) < 0) exit(1);
  }
  if (fsync(file) || close(file)) exit(1);
}

static void *read_for_ever(void *unused) {
  char *block = new_block();
  int file = open("data", O_RDONLY | O_DIRECT);
  for (long i = 0;; i++, blocks_done++) {
    if (pread(file, block, BLOCK, i % FILE_BLOCKS * BLOCK) != BLOCK) exit(1);
  }
  return unused;
}

static void *write_for_ever(void *number) {
  char name[32], *block = new_block();
  sprintf(name, "saved-%ld", (long)number);
  for (;; blocks_done += FILE_BLOCKS / 4) save(name, block, FILE_BLOCKS / 4);
  return NULL;
}

// Files are counted whole, so a measurement begins and ends with one. Returns the time.
static double await_progress(void) {
  long before = blocks_done;
  for (int i = 0; i < 1000 && blocks_done == before; i++) usleep(1000);
  return seconds(CLOCK_MONOTONIC);
}

static double use_disk(void *(*use)(void *), double duration, long threads) {
  if (use == read_for_ever && access("data", F_OK)) save("data", new_block(), FILE_BLOCKS);
  pthread_t thread;
  for (long i = 0; i < threads; i++) pthread_create(&thread, NULL, use, (void *)i);
  if (!threads) return 0;
  sleep(WARM_UP_SECONDS);
  double start = await_progress(), before = blocks_done;
  usleep(duration * 1e6);
  double end = await_progress();
  return (blocks_done - before) * BLOCK / (1 << 20) / (end - start);
}

static struct sockaddr_in trainer_at(const char *address) {
  return (struct sockaddr_in){AF_INET, htons(4000), {inet_addr(address)}};
}

// Its loader must deal with every message before the next step: a harm that no guard covers.
static void train(const char *busy_file) {
  struct sockaddr_in own = trainer_at("0.0.0.0");
  int messages = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0), file = open(busy_file, O_WRONLY);
  if (file < 0 || bind(messages, (struct sockaddr *)&own, sizeof own)) exit(1);
  for (double busy = 0, cost; ; busy += 0.004) {
    double delay = 0;
    while (recv(messages, &cost, sizeof cost, 0) > 0) delay += cost;
    usleep((delay + 0.004) * 1e6);
    char digits[32];
    if (pwrite(file, digits, sprintf(digits, "%020.6f", busy), 0) < 0) exit(1);
  }
}

// Each message costs the trainer a part of the time that the work before it took.
static void pester(const char *address, double part) {
  struct sockaddr_in trainer = trainer_at(address);
  for (int messages = socket(AF_INET, SOCK_DGRAM, 0);;) {
    double start = seconds(CLOCK_THREAD_CPUTIME_ID);
    work();
    double cost = part * (seconds(CLOCK_THREAD_CPUTIME_ID) - start);
    sendto(messages, &cost, sizeof cost, 0, (struct sockaddr *)&trainer, sizeof trainer);
  }
}

static void succeed(int signal) { _exit(0); }

int main(int count, char **args) {
  signal(SIGTERM, succeed);
  if (count == 4 && !strcmp(args[1], "grow")) {
    say(atof(args[2]) / allocate(atof(args[2]), atof(args[3])));
    wait_for_ever(NULL);
  }
  if (count == 4 && !strcmp(args[1], "pester")) pester(args[2], atof(args[3]));
  if (count == 3 && !strcmp(args[1], "train")) train(args[2]);
  if (count == 4) {
    say(use_disk(!strcmp(args[1], "read") ? read_for_ever : write_for_ever, atof(args[2]), atol(args[3])));
    _exit(0);
  }
  if (count != 3) return 2;
  double (*mode)(double) = !strcmp(args[1], "loader")       ? loader
                           : !strcmp(args[1], "spin")       ? spin
                           : !strcmp(args[1], "grab")       ? grab
                           : !strcmp(args[1], "linger")     ? linger
                           : !strcmp(args[1], "hold")       ? hold
                           : !strcmp(args[1], "threads")    ? threads
                           : !strcmp(args[1], "look-up")    ? look_up
                           : !strcmp(args[1], "make-files") ? make_files
                                                            : await_change;
  say(mode(atof(args[2])));
}
