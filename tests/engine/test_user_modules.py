"""Workers have the user's modules, and the process's settings, as this process has them."""

import contextlib
import csv
import dataclasses
import enum
import functools
import importlib
import os
import random
import sqlite3
import sys
import textwrap
import time
import typing
import warnings

import numpy as np
import pytest
from running import collect
from watching import marker, output_of

import headrace as hr


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules, by their dotted names, and imports the first."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)

    def write(**sources):
        for name, source in sources.items():
            path = tmp_path.joinpath(*name.split("__")).with_suffix(".py")
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(next(iter(sources)).replace("__", "."))

    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


def everywhere(pipe, pool):
    items = collect(pipe, pool)
    assert items == collect(pipe, 0)
    return items


READERS = {
    "an attribute": "import conf\ndef read(_): return conf.SIZE",
    "a shared dict": "from conf import OPTIONS\ndef read(_): return OPTIONS['size']",
    "an import in the body": "def read(_):\n    from conf import SIZE\n    return SIZE",
    "a dotted name": "import space.inner\ndef read(_): return space.inner.size()",
    "a relative import": "from space.inner import relative\nread = relative",
    "getattr": "import conf\ndef read(_): return getattr(conf, 'SI' + 'ZE'.upper())",
    "vars": "import conf\ndef read(_): return vars(conf)['SIZE']",
    "eval": "import conf\ndef read(_): return eval('conf.SIZE')",
    "import_module": "import importlib\ndef read(_): return importlib.import_module('conf').size()",
    "a class attribute": "from conf import Options\ndef read(_): return Options.size",
    "an attribute dict": "from conf import DOTTED\ndef read(_): return DOTTED.size",
    "a dataclass": "import dataclasses, conf\ndef read(_): return dataclasses.replace(conf.RECORD).size",
    "an object with a client": "from conf import STORE\ndef read(_): return STORE.read()",
    "a cached function": "import functools, conf\n@functools.lru_cache\ndef read(_): return conf.SIZE",
    "a decorator": "import conf\n@conf.wrapped\ndef read(_): return conf.SIZE",
    "a library's decorator": (
        "import contextlib, conf\n@contextlib.contextmanager\ndef size(): yield conf.SIZE\n"
        "def read(_):\n    with size() as n: return n"
    ),
    "singledispatch": "import functools, conf\n@functools.singledispatch\ndef read(_): return conf.SIZE",
    "a cached object": "import conf\ndef read(_): return conf.options().size",
    "a metaclass's object": "import conf\ndef read(_): return conf.Single().size",
    "an enum's member": "import conf\ndef read(_): return conf.Unit.ONE.size",
    "a frozen dict": "import conf\ndef read(_): return conf.FROZEN['size']",
    "a bounded dict": "import conf\ndef read(_): return conf.RECENT['size']",
    "a __new__ with arguments": "import conf\ndef read(_): return conf.MADE.size",
    "a registry": "from conf import Plugin\ndef read(_): return Plugin.registry['sized']().size()",
    "a pickle": "import pickle\ndef read(_): return pickle.loads(b'cconf\\nSized\\n)R.').size()",
}
CONF = """
    import collections, dataclasses, enum, functools, sqlite3

    SIZE, OPTIONS = 1, {"size": 1}

    def size():
        return SIZE

    def wrapped(function):
        return functools.wraps(function)(lambda *arguments: function(*arguments))

    class Options:
        size = 1

    class Dotted(dict):
        __getattr__ = dict.__getitem__

    @dataclasses.dataclass
    class Record:
        size: int = 1
        names: list = dataclasses.field(default_factory=list)

    class Store:
        def __init__(self):
            self.client, self.size = sqlite3.connect(":memory:"), 1

        def read(self):
            return self.client.execute("select ?", [self.size]).fetchone()[0]

    class Plugin:
        registry = {}

        def __init_subclass__(cls, name):
            assert name not in cls.registry
            cls.registry[name] = cls

    class Sized(Plugin, name="sized"):
        def size(self):
            return SIZE

    @functools.lru_cache
    def options():
        return Record()

    class Singleton(type):
        def __call__(cls):
            cls._only = vars(cls).get("_only") or super().__call__()
            return cls._only

    class Single(metaclass=Singleton):
        size = 1

    class Unit(enum.Enum):
        ONE = 1

        def __init__(self, size):
            self.size = size

    class Frozen(dict):
        def __setitem__(self, key, value):
            raise TypeError

    class Recent(collections.OrderedDict):
        def __init__(self, most):
            self.most = most

    class Made:
        def __new__(cls, name):
            return super().__new__(cls)

    DOTTED, RECORD, STORE = Dotted(size=1), Record(), Store()
    FROZEN, RECENT, MADE = Frozen(), Recent(3), Made("a")
"""
INNER = """
    import conf

    def size():
        return conf.SIZE

    def relative(_):
        from . import inner

        return inner.size()
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", READERS.values(), ids=READERS)
def test_settings_reach_warm_workers_however_they_are_read(project, pool, source):
    conf = project(conf=CONF, space__inner=INNER)
    pipe = hr.Pipeline(range(3)).map(project(reader=source).read)
    for size in (5, 6):
        conf.SIZE = conf.OPTIONS["size"] = conf.DOTTED["size"] = size
        conf.Options.size = conf.RECORD.size = conf.STORE.size = size
        conf.options().size = conf.Single().size = conf.Unit.ONE.size = size
        conf.RECENT["size"] = conf.MADE.size = size
        conf.FROZEN.update(size=size)
        assert collect(pipe, pool) == [size] * 3


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 20])
def test_a_cache_brings_the_results_that_can_be_sent(pool, maxsize, typed):
    @functools.lru_cache(maxsize, typed)
    def made(*arguments, **keywords):
        return sqlite3.connect(":memory:") if "client" in keywords else [os.getpid()]

    calls = [((), {}), ((1,), {}), (("a",), {}), (((1, 2),), {}), ((1, "b"), {}), ((), {"b": 1})]
    calls += [((1, 2, 3), {"b": 1}), ((1,), {"b": 1, "c": (), "d": 2})]
    for number, (arguments, keywords) in enumerate(calls):
        made(*arguments, **keywords)[0] = number

    def read(call):
        return made(client=1).execute("select ?", made(*call[0], **call[1])).fetchone()[0]

    with contextlib.closing(made(client=1)):
        assert everywhere(hr.Pipeline(calls).map(read), pool) == list(range(len(calls)))


def test_classes_that_no_import_makes_keep_their_slots_and_members(pool):
    @dataclasses.dataclass(slots=True)
    class Box:
        width: int

    class Pair(typing.NamedTuple):
        box: Box
        name: str

    class Unit(enum.Enum):
        INCH = 25, "in"

        def __init__(self, width, short):
            self.width, self.short = width, short

    pipe = hr.Pipeline(range(2)).map(lambda n: Pair(Box(n * Unit.INCH.width), Unit.INCH.short))
    assert everywhere(pipe, pool) == [(Box(0), "in"), (Box(25), "in")]


def test_limits_the_time_zone_and_warnings_as_errors_reach_warm_workers(pool, monkeypatch):
    from PIL import PngImagePlugin

    def read(_):
        with contextlib.suppress(UserWarning):
            return warnings.warn("a bad sample", stacklevel=1)
        return csv.field_size_limit(), PngImagePlugin.MAX_TEXT_CHUNK, time.localtime(0).tm_hour

    with contextlib.ExitStack() as stack:
        stack.callback(time.tzset)
        stack.callback(csv.field_size_limit, csv.field_size_limit(7))
        patch = stack.enter_context(monkeypatch.context())
        patch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 8)
        patch.setenv("TZ", "JST-9")
        time.tzset()
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", "a bad")
        assert everywhere(hr.Pipeline(range(2)).map(read), pool) == [(7, 8, 9)] * 2


def test_sys_modules_may_hold_what_is_no_module(project, pool, monkeypatch):
    class Impostor:
        __slots__ = ()
        __class__ = type(sys)  # As cffi's libraries have.

    read = project(replaced="SIZE = 3\ndef read(_): return SIZE").read
    with monkeypatch.context() as patch:
        for name, entry in {"impostor": Impostor(), "replaced": Impostor(), "blocked": None}.items():
            patch.setitem(sys.modules, name, entry)
        assert everywhere(hr.Pipeline(range(2)).map(read), pool) == [3, 3]


def test_a_class_and_its_reloaded_self_stay_apart(project, pool):
    old = project(shapes="class Shape:\n    def size(self): return 1").Shape()
    new = importlib.reload(project(shapes="class Shape:\n    def size(self): return 22")).Shape()
    assert everywhere(hr.Pipeline(range(2)).map(lambda _: (old.size(), new.size())), pool) == [(1, 22)] * 2


def test_a_workers_import_does_not_write_over_what_ours_wrote(project, pool, tmp_path):
    job = project(
        job="""
        import pathlib
        LOG, NOTE = open(__file__ + ".log", "w"), pathlib.Path(__file__ + ".note")
        NOTE.write_text("begun")
        def read(_): return NOTE.read_text()
        """
    )
    with job.LOG:
        job.LOG.write("a loss")
    job.NOTE.write_text("half done")
    assert collect(hr.Pipeline(range(2)).map(job.read), pool) == ["half done"] * 2
    assert (tmp_path / "job.py.log").read_text() == "a loss"


def test_a_patch_of_a_library_reaches_warm_workers_and_is_undone(pool, monkeypatch):
    dedent = textwrap.dedent
    pipe = hr.Pipeline([" a"] * 4).map(lambda text: textwrap.TextWrapper().fill(textwrap.dedent(text)))
    with monkeypatch.context() as patch:
        patch.setattr(textwrap, "dedent", lambda text: dedent(text) * 2)
        patch.setattr(textwrap.TextWrapper, "wrap", lambda _, text: [text.upper()])
        assert everywhere(pipe, pool) == ["AA"] * 4
    assert everywhere(pipe, pool) == ["a"] * 4


NOISE = """
    import numpy as np

    RNG, BITS = np.random.default_rng(0), np.random.PCG64(0)

    def held(): return RNG.random()
    def of_bits(): return np.random.Generator(BITS).random()
    def unseeded(): return np.random.default_rng().random()
"""


@pytest.mark.parametrize("name", ["held", "of_bits", "unseeded"])
def test_draws_of_a_function_that_is_picked_by_name_are_seeded(project, pool, name):
    reader = project(reader=f"import noise\ndef read(_): return getattr(noise, {name!r})()", noise=NOISE)
    assert len(set(everywhere(hr.Pipeline(range(40)).map(reader.read), pool))) == 40
    assert random_after_seeding() != random_after_seeding()


def random_after_seeding():
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        return np.random.default_rng().random()


LATE = """
    import functools
    import numpy as np

    RNG = None

    @functools.cache
    def cached():
        return np.random.default_rng(0)

    def in_a_global():
        global RNG
        RNG = RNG or np.random.default_rng(0)
        return RNG

    class Data:
        def __init__(self, how):
            self.rng, self.table, self.how, self.other = None, {}, how, np.random.default_rng(0)

        def __len__(self):
            return 300

        def __getitem__(self, index):
            return self.other.random(), (eval(self.how).random() if index % 100 > 90 else index)

        def attribute(self):
            self.rng = self.rng or np.random.default_rng(0)
            return self.rng

        def item(self):
            return self.table.setdefault("a", np.random.default_rng(0))
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cached()", "in_a_global()", "self.attribute()", "self.item()"])
def test_a_generator_that_a_late_sample_makes_is_seeded(project, pool, how):
    pipe = hr.Pipeline(project(late=LATE).Data(how))
    draws = everywhere(pipe, pool)
    assert len({draw for pair in draws for draw in pair}) == 600
    assert collect(pipe, pool) == draws


def test_a_late_generator_is_refused_if_its_sample_cannot_be_made_again(project, pool):
    data = project(late=LATE).Data("self.attribute()")
    pipe = hr.Pipeline([[0]] * 5000 + [[99]]).map(lambda row: data[row.pop()])
    with pytest.raises(hr.Error, match="made a random generator in mid-run"):
        collect(pipe, 0)


def test_generators_of_a_librarys_class_and_of_opencv_are_seeded(project, pool, tmp_path, monkeypatch):
    cv2 = pytest.importorskip("cv2")
    monkeypatch.syspath_prepend(site := tmp_path / "site-packages")
    site.mkdir()
    (site / "noisy.py").write_text("import numpy\nclass Noise: R = numpy.random.RandomState(0)")
    noise = project(reader="import noisy\nNOISE = noisy.Noise()").NOISE
    pipe = hr.Pipeline(range(40)).map(lambda _: (noise.R.rand(), cv2.randu(np.zeros(1), 0, 1).item()))
    assert len({draw for pair in everywhere(pipe, pool) for draw in pair}) == 80


DATA = """
    import enum, typing

    class Side(enum.Enum):
        LEFT = 1

    class Row(typing.NamedTuple):
        value: int

    class Base:
        def __getitem__(self, index):
            return Row(helper(index) + Side.LEFT.value)

    class Data(Base):
        def __len__(self):
            return 3

    def helper(index):
        return 2 * index
"""
EDITS = {
    "a constant": DATA.replace("2 *", "1000 *"),
    "an enum": DATA.replace("LEFT = 1", "LEFT = 7"),
    "an override": DATA.replace("class Data(Base):", "class Data(Base):\n        __getitem__ = abs"),
    "the bases": DATA.replace("Data(Base)", "Data"),
    "half a line": DATA + "\n    def (",
    "an exit": "raise SystemExit(3)",
    "the file is gone": None,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_on_disk_changes_nothing(project, pool, tmp_path, edit):
    data = project(data=DATA)
    (tmp_path / "data.py").unlink() if edit is None else project(data=edit)
    rows = everywhere(hr.Pipeline(data.Data()), pool)
    assert (rows, type(rows[0])) == ([(1,), (3,), (5,)], data.Row)


def test_a_warm_pool_runs_what_was_reloaded_or_patched(project, pool):
    data = project(data=DATA)
    assert collect(hr.Pipeline(data.Data()), pool) == [(1,), (3,), (5,)]
    importlib.reload(project(data=EDITS["a constant"]))
    assert collect(hr.Pipeline(data.Data()), pool) == [(1,), (1001,), (2001,)]
    data.helper = lambda index: -index
    assert collect(hr.Pipeline(data.Data()), pool) == [(1,), (0,), (-1,)]


@pytest.mark.slow
def test_a_module_that_only_workers_import_is_the_same_for_a_replacement(project, tmp_path_factory):
    first_time = marker(tmp_path_factory.mktemp("marks"))
    module = project(
        lazy="def read():\n    import late\n    return late.VALUE, late.__file__", late="VALUE = 1"
    )

    def edit_and_die(number):
        value, path = module.read()
        if number == 2 and first_time(number):
            with open(path, "w") as file:
                file.write("VALUE = 22")
            os._exit(1)
        return value

    assert collect(hr.Pipeline(range(5)).map(edit_and_die), 1) == [1] * 5


@pytest.mark.slow
def test_runs_that_share_a_pool_keep_their_own_values(project, pool, monkeypatch):
    conf = project(conf=CONF)
    pipe = hr.Pipeline(range(4000)).map(lambda _: (conf.size(), conf.Options.size, os.environ["A_SIZE"]))
    runs = []
    for size in (1, 2):
        conf.SIZE = conf.Options.size = size
        monkeypatch.setenv("A_SIZE", str(size))
        runs.append(pipe.open(workers=pool, memory_limit=20_000).__enter__())
    assert set(zip(*runs, strict=True)) == {((1, 1, "1"), (2, 2, "2"))}
    runs[1].close()


def test_samples_bring_their_classes_settings(project, pool):
    conf = project(conf=CONF)
    conf.SIZE = 9
    assert everywhere(hr.Pipeline(lambda: [conf.Sized()]).map(lambda item: item.size()), pool) == [9]


def test_what_an_import_does_to_a_library_is_done_in_workers(project, pool):
    source = """
        import mimetypes

        mimetypes.add_type("a/b", ".ab")

        def kind(name):
            return mimetypes.guess_type(name)[0]
    """
    assert everywhere(hr.Pipeline(["x.ab"]).map(project(kinds=source).kind), pool) == ["a/b"]


def test_a_lambda_does_not_make_workers_import_its_module(project, pool, tmp_path):
    service = project(service="open(__file__ + '.log', 'a').write('x')\nSIZE = 1\nread = lambda _: SIZE")
    service.SIZE = 4
    assert collect(hr.Pipeline([0]).map(service.read), pool) == [4]
    assert (tmp_path / "service.py.log").read_text() == "x"


CLIENTS = """
    import sqlite3

    made_on_use = set_up = None
    by_name = {}

    def on_use(number):
        global made_on_use
        made_on_use = made_on_use or sqlite3.connect(":memory:")
        return made_on_use.execute("select ?", [number]).fetchone()[0]

    def from_table(number):
        if "main" not in by_name:
            by_name["main"] = sqlite3.connect(":memory:")
        return by_name["main"].execute("select ?", [number]).fetchone()[0]

    def if_set_up(number):
        try:
            return number if set_up else -1
        except:
            return -2
"""


@pytest.mark.parametrize("name", ["on_use", "from_table"])
def test_a_client_that_is_made_on_first_use_is_made_again(project, pool, name):
    function = getattr(project(clients=CLIENTS), name)
    assert [function(7), *collect(hr.Pipeline(range(2)).map(function), pool)] == [7, 0, 1]


def test_a_client_that_no_import_makes_is_refused_and_blames_no_sample(project, pool):
    clients = project(clients=CLIENTS)
    clients.set_up = clients.sqlite3.connect(":memory:")
    with pytest.raises(hr.Error, match=r"clients\.set_up cannot be sent.*Connection.*workers=0") as caught:
        collect(hr.Pipeline(range(2)).map(clients.if_set_up), pool, on_error="skip")
    assert not isinstance(caught.value, hr.SampleError)


@pytest.mark.slow
def test_a_script_with_pickles_of_its_own_classes_and_a_global_that_workers_never_use(tmp_path):
    source = """
        import pickle, socket
        import headrace as hr

        SCALE, log = 3, socket.socket()

        class Record:
            def value(self):
                return SCALE

        class Data:
            def __init__(self, inner):
                self.inner = log and inner

            def __getattr__(self, name):
                return getattr(self.inner, name)

            def __len__(self):
                return len(self.inner)

            def __getitem__(self, index):
                return pickle.loads(self.inner[index]).value()

        print(list(hr.Pipeline(Data([pickle.dumps(Record())] * 2))))
        log.close()
    """
    assert output_of(tmp_path, source) == "[3, 3]\n"


def test_a_project_that_was_installed_from_its_folder_is_the_users(project, pool, tmp_path, monkeypatch):
    (record := tmp_path / "site-packages/own-1.dist-info").mkdir(parents=True)
    files = {"direct_url.json": '{"dir_info": {}}', "INSTALLER": "pip", "RECORD": "own.py,,"}
    for name, text in (files | {"../own.py": "SIZE = 1\ndef read(_): return SIZE"}).items():
        (record / name).write_text(text)
    monkeypatch.syspath_prepend(record.parent)
    own = importlib.import_module("own")
    own.SIZE = 2
    assert collect(hr.Pipeline([0]).map(own.read), pool) == [2]


def test_the_environment_and_the_folder_reach_warm_workers(pool, tmp_path, monkeypatch):
    pipe = hr.Pipeline([0]).map(lambda _: (os.environ.get("A_NAME"), os.getcwd(), sys.argv[-1]))
    with monkeypatch.context() as patch:
        patch.setenv("A_NAME", "set")
        patch.chdir(tmp_path)
        patch.setattr(sys, "argv", ["train.py", "--fast"])
        assert collect(pipe, pool) == [("set", str(tmp_path), "--fast")]
    assert everywhere(pipe, pool)[0][0] is None


def test_pillows_switches_reach_warm_workers_and_are_undone(pool, monkeypatch):
    from PIL import Image, ImageFile

    pipe = hr.Pipeline([0]).map(lambda _: (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES))
    with monkeypatch.context() as patch:
        patch.setattr(Image, "MAX_IMAGE_PIXELS", None)
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        assert collect(pipe, pool) == [(None, True)]
    assert everywhere(pipe, pool) == [(Image.MAX_IMAGE_PIXELS, False)]


def test_torchs_dtype_and_rank_reach_workers(pool, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch = pytest.importorskip("torch")

    def look(_):
        import torch.distributed as ranks

        return torch.zeros(1).dtype, ranks.is_initialized() and (ranks.get_rank(), ranks.get_world_size())

    pipe = hr.Pipeline([0]).map(look)
    torch.set_default_dtype(torch.float64)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert collect(pipe, pool) == [(torch.float64, (0, 1))]
    finally:
        torch.set_default_dtype(torch.float32)
        torch.distributed.destroy_process_group()
    assert collect(pipe, pool) == [(torch.float32, False)]


def test_strings_hash_alike_in_every_worker(ready_pool):
    pipe = hr.Pipeline(np.zeros(200)).map(lambda _: hash("a word"))
    assert len({*collect(pipe, ready_pool), *collect(pipe, 1)}) == 1


def test_a_class_that_a_library_made_at_run_time_comes_from_the_workers_import(project, pool):
    messages = project(
        messages="""
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

        file = descriptor_pb2.FileDescriptorProto(name="row.proto")
        file.message_type.add(name="Row").field.add(name="n", number=1, type="TYPE_INT32")
        (messages := descriptor_pool.DescriptorPool()).Add(file)
        Row = message_factory.GetMessageClass(messages.FindMessageTypeByName("Row"))

        def parse(data):
            return Row.FromString(data).n
        """
    )
    records = [messages.Row(n=n).SerializeToString() for n in range(3)]
    assert everywhere(hr.Pipeline(records).map(messages.parse), pool) == [0, 1, 2]
