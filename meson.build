project(
  'tfqueues',
  'c',
  meson_version: '>=1.10',
  default_options: ['buildtype=release', 'b_ndebug=true', 'warning_level=0'],
)

# The kernels of each directory under tfqueues/. A kernel is installed only as an extension module.
kernels = {
  '_kernels/storage': ['column', 'containers', 'cuda_tensors', 'free_lists', 'gather', 'layout', 'memory', 'traversal'],
  '_kernels/waiting': ['gil', 'metrics', 'primitives', 'resource', 'sleeper', 'wait_queue'],
  'array_ops/_kernels': ['indexing', 'quantization_params', 'quantize', 'runtime', 'sequences', 'strided', 'unique'],
  'async_/_kernels': ['request_future', 'requests', 'task_state'],
  'data/_images/_kernels': ['local_files', 'pixels'],
  'data/_kernels': ['blocks', 'collate', 'json_lines', 'rows', 'sequence_packing', 'tar_headers', 'tensor_views'],
  'records/_kernels': ['example', 'framing'],
  'remote/_kernels': ['arena', 'codec', 'frames', 'multiplexer', 'queue_calls', 'socket_io', 'stream', 'write_buffer'],
  'remote/_server/_kernels': ['call_handler', 'inbox'],
  'resources/accumulators/_kernels': ['arithmetic', 'dense_sum', 'sparse_sum', 'store'],
  'resources/arrays/_kernels': ['slot_access', 'stack', 'store', 'tensor_array'],
  'resources/batching/_kernels': ['backlog', 'formats', 'lanes'],
  'resources/queues/_kernels': ['enqueue', 'lease', 'ordering', 'packing', 'queue', 'recording', 'reservation', 'store'],
  'resources/replay/_kernels': ['containers', 'frame_copies', 'frames', 'latest', 'replay_buffer', 'sampling', 'store', 'trajectories'],
  'resources/samples/_kernels': ['columns', 'leases', 'states', 'table', 'writes'],
  'resources/staging/_kernels': ['area', 'barrier', 'keyed_store', 'map_area', 'store'],
  'runners/_kernels': ['element_size', 'lease_recorder', 'lease_scope', 'retention', 'sequencer', 'worker_timer'],
}
# Declaration files that belong to no kernel.
headers = ['tfqueues/_kernels/capi.pxd', 'tfqueues/_kernels/storage/structs.pxd', 'tfqueues/data/_kernels/builtins.pxd']

compiler = meson.get_compiler('c')
fs = import('fs')
py = import('python').find_installation(pure: false)

modules = ['tfqueues._kernels._cyutility']
sources = headers
foreach directory, names : kernels
  foreach name : names
    path = 'tfqueues' / directory / name
    modules += path.replace('/', '.')
    sources += fs.exists(path + '.pxd') ? [path + '.py', path + '.pxd'] : [path + '.py']
  endforeach
endforeach
if host_machine.cpu_family() == 'x86_64'
  modules += 'tfqueues.array_ops._kernels.quantize_avx2'
endif

c_files = []
foreach module : modules
  c_files += module + '.c'
endforeach
translation = custom_target(
  'the kernels as C',
  output: c_files,
  depend_files: sources,
  command: [py, files('scripts/translate_kernels.py'), '@SOURCE_ROOT@', '@OUTDIR@', modules],
  console: true,
)

numpy_include = run_command(
  py, '-c', 'import numpy; print(numpy.get_include())', check: true,
).stdout().strip()
c_args = [
  '-DPY_SSIZE_T_CLEAN',  # Cython defines it too late for a precompiled header.
  '-I' + numpy_include,
  '-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION',
  '-DNPY_TARGET_VERSION=NPY_2_0_API_VERSION',
  # Errors from GCC 14 on, so older compilers must not let them through.
  '-Werror=incompatible-pointer-types',
  '-Werror=int-conversion',
  # Without it, x86 turns a prefetch for writing into one for reading.
  compiler.get_supported_arguments('-mprfchw'),
]
if compiler.get_id() == 'gcc'
  # Cython puts this macro on module initialization, which runs once but is slow to optimize.
  c_args += '-DCYTHON_SMALL_CODE=__attribute__((optimize(0)))'
endif
# So that quantization loops vectorize, and round the same with and without fused multiply-add.
float_args = ['-fno-trapping-math', '-ffp-contract=off']
group_args = {'default': [], 'float': float_args, 'avx2': float_args + '-mavx2'}
groups_by_name = {'quantization_params': 'float', 'quantize': 'float', 'quantize_avx2': 'avx2'}
threads = dependency('threads')

groups = {}
foreach index : range(modules.length())
  path = modules[index].replace('.', '/')
  group = groups_by_name.get(fs.name(path), 'default')
  groups += {group: groups.get(group, {}) + {path: translation[index]}}
endforeach

# Meson precompiles a header once per target, so the kernels with equal options form one library.
foreach group, c_files_by_path : groups
  library = static_library(
    group,
    c_files_by_path.values(),
    c_args: c_args + group_args[group],
    c_pch: group == 'default' ? numpy_include / 'numpy/arrayobject.h' : [],
    dependencies: [py.dependency(), threads],
    gnu_symbol_visibility: 'hidden',
    build_by_default: false,
  )
  foreach path, c_file : c_files_by_path
    py.extension_module(
      fs.name(path),
      objects: library.extract_objects(c_file),
      dependencies: threads,
      build_subdir: fs.parent(path).replace('/', '.'),
      install: true,
      subdir: fs.parent(path),
    )
  endforeach
endforeach

excluded = []
foreach source : sources
  excluded += fs.relative_to(source, 'tfqueues')
endforeach
install_subdir('tfqueues', install_dir: py.get_install_dir(), exclude_files: excluded)
