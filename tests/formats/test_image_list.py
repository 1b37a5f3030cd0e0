import csv
import gzip
import io
import os
import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.formats import ImageList

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def write(folder, content, name="list.txt"):
    file = folder / name
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


def rows(file, **columns):
    """Each (path, label) of a list, with no image read."""
    source = ImageList(file, "/absent", **columns)
    ids = np.arange(len(source))
    paths = [extent.file.removeprefix("/absent/") for extent in source.locate(ids)]
    labels = source.parse([b""] * len(ids), ids).get("label", [None] * len(ids))
    return list(zip(paths, labels.tolist() if isinstance(labels, np.ndarray) else labels, strict=True))


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    (folder / "cats").mkdir(parents=True)
    (folder / "cats/a.jpg").write_bytes(b"a")
    (folder / "b.png").write_bytes(b"bb")
    return folder


def test_samples_are_the_listed_files_in_order(data):
    source = ImageList(write(data, "cats/a.jpg 7\nb.png -1\ncats/a.jpg 7\n"))
    first, second = {"image": b"a", "label": 7}, {"image": b"bb", "label": -1}
    assert list(source) == [first, second, first]
    assert type(source[0]["label"]) is int
    assert source.key(1) == str(data / "b.png")


@pytest.mark.parametrize("ending", ["", ".jpg"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_titles_of_two_cells_are_not_the_header(tmp_path, separator, ending):
    text = f"By,Ana\nDate,2024-01-02\nfold,image_id,breed\n1,7{ending},pug\n1,8{ending},collie"
    file = write(tmp_path, text.replace(",", separator))
    assert rows(file) == [(f"7{ending}", "pug"), (f"8{ending}", "collie")]


def test_paths_are_appended_to_root(data, tmp_path):
    source = ImageList(write(tmp_path, "/cats/a.jpg\n./b.png\ncats\\a.jpg\n"), root=data)
    assert list(source) == [{"image": b"a"}, {"image": b"bb"}, {"image": b"a"}]


def test_without_root_an_absolute_path_is_itself(data, tmp_path):
    source = ImageList(write(tmp_path, f"{data}/b.png 1\ndata/cats/a.jpg 2\n"))
    assert [sample["image"] for sample in source] == [b"bb", b"a"]


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg 0\nmy cat 2.JPG 3\ncafé.png 12\n",
        "\ufeffa.jpg 0\r\nmy cat 2.JPG 3\r\ncafé.png 12",
        "a.jpg 0\rmy cat 2.JPG 3\rcafé.png 12\r",
        "\n  a.jpg    0  \n\n \nmy cat 2.JPG 3\t\n# b.jpg 4\ncafé.png 12\n\n",
        "a.jpg\t\t0\nmy cat 2.JPG\t3\ncafé.png 12\n",
        'file name label\na.jpg 0\n"my cat 2.JPG" 3\ncafé.png 12\n',
        "\ufeffpath,label\r\na.jpg,0\r\nmy cat 2.JPG,3\r\ncafé.png,12\r\n,\r\n",
        "a.jpg, 0,\nmy cat 2.JPG , 3,\ncafé.png, 12,\n",
        '"path","label"\n"a.jpg","0"\n"my cat 2.JPG","3"\n"café.png","12"\n',
        "Bild;Klasse\na.jpg;0\nmy cat 2.JPG;3\ncafé.png;12\n",
        ",filename,label\n0,a.jpg,0\n1,my cat 2.JPG,3\n2,café.png,12\n",
        ",Unnamed: 0,Bild,Klasse\n0,0,a.jpg,0\n1,1,my cat 2.JPG,3\n2,2,café.png,12\n",
        "\tfile\tnote\tlabel\n0\ta.jpg\t\t0\n1\tmy cat 2.JPG\tx\t3\n2\tcafé.png\t\t12\n",
        "path\t\tlabel\na.jpg\t\t0\nmy cat 2.JPG\t3\ncafé.png\t12\n",
        "Survey 2024\nby me\n\nClass ID,File Name\n0,a.jpg\n3,my cat 2.JPG\n12,café.png\n",
        "Survey,,\nBy,Ana,\n,,\n,Label,Photo\n,0,a.jpg\n,,\n,3,my cat 2.JPG\n,12,café.png\n",
        "sep=:\r\nlabel:path\r\n0:a.jpg\r\n3:my cat 2.JPG\r\n12:café.png\r\n",
        "sep=\t\nlabel\tpath\n0\ta.jpg\n3\tmy cat 2.JPG\n12\tcafé.png\n",
        'note,image,target\n"a ""b""\n\nc",a.jpg,0\n,my cat 2.JPG,3\n,café.png,12\n',
        "file|width|height|class|fold\na.jpg|8|8|0|1\nmy cat 2.JPG|8|8|3|1\ncafé.png|8|8|12|1\n",
        "image_id,mask,file,label\n7,m.png,a.jpg,0\n8,m.png,my cat 2.JPG,3\n9,m.png,café.png,12\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text):
    assert rows(write(tmp_path, text)) == [("a.jpg", 0), ("my cat 2.JPG", 3), ("café.png", 12)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.jpg 1\nb.jpg 5.58\nc.jpg -1e-3", [("a.jpg", 1.0), ("b.jpg", 5.58), ("c.jpg", -0.001)]),
        ("a.jpg 0 1\nb.jpg 1  0", [("a.jpg", [0, 1]), ("b.jpg", [1, 0])]),
        ("image,0,1\na.jpg,0,1\nb.jpg,0.5,0", [("a.jpg", [0.0, 1.0]), ("b.jpg", [0.5, 0.0])]),
        ("path\nmy cat 2.jpg\n3 a,b.jpg", [("my cat 2.jpg", None), ("3 a,b.jpg", None)]),
        ("a 1.jpg /masks/a 1.png", [("a 1.jpg", "/masks/a 1.png")]),
        ('a.jpg 747\nb.jpg "a jet"\nc.jpg a jet', [("a.jpg", "747"), ("b.jpg", "a jet"), ("c.jpg", "a jet")]),
        ('"a, ""b"".jpg","cat, tabby"', [('a, "b".jpg', "cat, tabby")]),
        ("a,b;c.jpg 1\nv1.jpgs/d.jpg 2", [("a,b;c.jpg", 1), ("v1.jpgs/d.jpg", 2)]),
        ("a.jpg (1).jpg\t1", [("a.jpg (1).jpg", 1)]),
        ("id,breed\n00be,pug\n17,pug", [("00be", "pug"), ("17", "pug")]),
        ("0001,sketch\n0002,photo", [("0001", "sketch"), ("0002", "photo")]),
        ("cat 0\nimage 1", [("cat", 0), ("image", 1)]),
        ("Dogs\nbreed,id\npug,007", [("007", "pug")]),
        ("patient_id,image_id,cancer,label\n5,007,no,1", [("007", 1)]),
        (",path\n0,a.jpg", [("a.jpg", None)]),
        ("Remarks,id,breed,\nold,007,pug,", [("007", "pug")]),
        ("name,kind\nrex,photo\n./file,no\ntom,cat", [("rex", "photo"), ("file", "no"), ("tom", "cat")]),
        ("breed,id\nimage,img_0\npug,img_1", [("img_0", "image"), ("img_1", "pug")]),
        ("ID;Datei;Klasse;label\n1;a.jpg;x;3", [("a.jpg", 3)]),
        ("Sr. No,Image,Label\n1,a.jpg,4", [("a.jpg", 4)]),
        ("Unnamed: 0,file,label\n0,a.jpg,4", [("a.jpg", 4)]),
        ("No.,Photo,Grade\n1,a.jpg,4", [("a.jpg", 4)]),
        ("image,patient_id,diagnosis\na.jpg,100,4", [("a.jpg", 4)]),
        ("Column1,Column2\na.jpg,4", [("a.jpg", 4)]),
        ("Survey 2024\nfile\tbreed\na.jpg\tpug", [("a.jpg", "pug")]),
        ("Image labels\nfile\tbreed\na.jpg\tpug", [("a.jpg", "pug")]),
        ("id,tags\n007,a;b\n008,c;d", [("007", "a;b"), ("008", "c;d")]),
        ("n1 tench, Tinca\nn2 cod\nn3 eel", [("n1", "tench, Tinca"), ("n2", "cod"), ("n3", "eel")]),
        ("style,id\nsketch,a_1\nphoto,a_2", [("a_1", "sketch"), ("a_2", "photo")]),
        ("page,label,file\nweb/a.html,3,a.jpg", [("a.jpg", 3)]),
        ("id,segmentation\n2007_1,m/1.png", [("2007_1", "m/1.png")]),
        ("Width,Height,X1,ClassId,Path\n27,26,5,20,a.png", [("a.png", 20)]),
        ("path class name\na.jpg tabby cat", [("a.jpg", "tabby cat")]),
        ("noisy,clean\na.jpg,b.jpg", [("a.jpg", "b.jpg")]),
        ("path,label,class\na.jpg,1,2", [("a.jpg", [1, 2])]),
        ("path,label,age\na.jpg,1,30", [("a.jpg", 1)]),
        ("S.No,Image,Label\n1,a.jpg,4", [("a.jpg", 4)]),
        ("path,id\na.jpg,4", [("a.jpg", 4)]),
        ("image,x,y,width,height\na.jpg,1,2,3,4", [("a.jpg", [1, 2, 3, 4])]),
        ("id,cat,dog,file,fold\n7,True,False,a.jpg,2", [("a.jpg", [1, 0])]),
        ("breed,name\n0,7\n1,8", [("7", 0), ("8", 1)]),
        ("fold,name,label\n1,7,0\n1,8,1", [("7", 0), ("8", 1)]),
        ("breed,fname\n0,img_0\n1,img_1", [("img_0", 0), ("img_1", 1)]),
        ("./rex,pug\ntom,tabby", [("rex", "pug"), ("tom", "tabby")]),
        ("file,label,\na.jpg,1,blurred\nb.jpg,2,", [("a.jpg", 1), ("b.jpg", 2)]),
        ("Name,Ana\nid,label\n007,pug", [("007", "pug")]),
        ("Exported,2024-01-02\nfile,x,y\na.jpg,1,2", [("a.jpg", [1, 2])]),
        ("scan,preview\na.npy,a.jpg", [("a.npy", "a.jpg")]),
        ("path,label,fold\na.jpg,1,3", [("a.jpg", 1)]),
        ("file_name,0,1\na.jpg,1,0", [("a.jpg", [1, 0])]),
        ("id label\nx1\tcat", [("x1", "cat")]),
        ("id,mask\n17,m/17.png", [("17", "m/17.png")]),
        ("Nummer;Klasse\n1;Hund\n2;Katze", [("1", "Hund"), ("2", "Katze")]),
        ("GalaxyID,Class1.1,Class1.2\n100008,0.25,0.75", [("100008", [0.25, 0.75])]),
        ('"","File.Name","Class"\n"1","a.jpg",3', [("a.jpg", 3)]),
        ("cat 0\ndog 1", [("cat", 0), ("dog", 1)]),
        ("a.jpg 0\nimg_2 1\n./cat 2", [("a.jpg", 0), ("img_2", 1), ("cat", 2)]),
    ],
)
def test_kinds_of_name_and_label(tmp_path, text, expected):
    assert repr(rows(write(tmp_path, text))) == repr(expected)  # As text, so that 1 differs from 1.0.


@pytest.mark.parametrize(("labels", "dtype"), [("1 2", np.int64), ("1 2.0", np.float32)])
def test_several_labels_are_a_fresh_array(data, labels, dtype):
    source = ImageList(write(data, f"b.png {labels}\n"))
    source[0]["label"][:] = 9
    np.testing.assert_array_equal(source[0]["label"], np.array([1, 2], dtype), strict=True)


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("a.jpg 0\n\nb.jpg abc\nc.jpg 1", 3, "'abc'"),
        ("a.jpg abc\nb.jpg 0\nc.jpg 1", 1, "'abc'"),
        ("a.jpg 0\nb.jpg abc", 2, "'abc'"),
        ("a.jpg 0.5\nb.jpg nan", 2, "'nan'"),
        ("a.jpg 0\nb.jpg 1_0", 2, "'1_0'"),
        ("a.jpg\nb.jpg 0\nc.jpg 1", 1, "no label"),
        ("path,label\na.jpg,cat\nb.jpg,", 3, "no label"),
        ("a.jpg 0\nb.jpg,1", 2, "no label"),
        ("a.jpg 0 1\nb.jpg 0 1 1\nc.jpg 0 1", 2, "3 numbers"),
        ("id,target\n1,16 0\n2,7 1 2\n3,5 1", 3, "give each class a column"),
        ("path,x,y\na.jpg,1,0\nb.jpg,,0\nc.jpg,1,1", 3, "an empty cell"),
        ("2\nBald Young\na.jpg -1 1\nb.jpg 1 1", 1, "no sample with '# '"),
        ("a.jpg,,1\nb.jpg,,2", 1, "must all be numbers"),
        ("path,x,y\na.jpg,nan,1\nb.jpg,0,1\nc.jpg,1,0", 2, "'nan 1'"),
        ("a.jpg,0,train", 1, "must all be numbers"),
        ("a.jpg;5,58\nb.jpg;0,88\nc.jpg;1", 1, "one number or two"),
        ("a.jpg 0\nb.jpg 99999999999999999999", 2, "64-bit"),
        ('a.jpg,0\n"b.jpg,1\nc.jpg,2', 2, "quoted"),
        ("a.jpg,0\n,1", 2, "first column"),
        ("file note label split\na.jpg old cat train\nb.jpg  dog train", 1, "Put tabs or commas"),
        ('label file split\n0 a.jpg val\n3 "my cat 2.JPG" val\n12 café.png train', 1, "Put tabs or commas"),
        ("file label fold\na.jpg 3 1", 1, "Put tabs or commas"),
        ("name,kind\nrex,photo\nfile,no\ntom,cat", 3, "Write ./ before"),
        ("file;class;\na.jpg;0;7\nb.jpg;1;8", 1, "could be the label"),
        (",file,labels,,\n0,a.jpg,0,1,0", 1, "could be the label"),
        ("0,a.jpg,3", 1, "first column"),
        ("label,path\n3,a.jpg\n4,", 3, "column 1"),
        ("id,label\n1,owl\nid,label\n2,bus", 3, "one header"),
        ("label,path\n3,a.jpg\n,b.jpg", 3, "no label"),
        ("path,label\na.jpg,\nb.jpg,", 1, "every label is empty"),
        (",path,label\n0,a.jpg,3.0\n1,b.jpg,\n2,c.jpg,4.0", 3, "no label"),
        ('"","path","label"\n"1","a.jpg",3\n"2","b.jpg",NA', 3, "'NA'"),
        ("path,label,split\na.jpg,cat, tabby,train", 2, "4 cells, for 3 columns"),
        ('path,label\na.jpg,"cat\nb.jpg,dog"', 2, "next line"),
        ('path,label,note\na.jpg,1,"two\nlines"\nb.jpg,x,\nc.jpg,2,', 4, "'x'"),
        pytest.param("a.jpg 1\n" * 60 + "b.jpg 1.5", 61, "into floats", id="a stray fraction"),
        ("X,file,y\n1,a.jpg,4", 1, "columns are 'X', 'file', 'y'"),
        ("path,genus,breed\na.jpg,canis,pug", 1, "columns are 'path', 'genus', 'breed'"),
        ("path,label,class,place\na.jpg,1,2,x", 1, "could be the label"),
        ("path,label,x_min\na.jpg,1,30", 1, "could be the label, or all"),
        ("path,id,camera\na.jpg,1,2", 1, "could be the label, or all"),
        ("path\t\tx\ty\nlong.jpg\t1\t2\na.jpg\t\t3\t4", 1, "could be the label"),
        ("id,breed\n007,\n008,", 1, "every label is empty"),
        ("file,truth\nx_1,m/1.png", 1, "could be the image's path"),
        ("id\tbreed\n007\t\n008\t", 1, "every label is empty"),
        ("mask,image\nm.png,a.jpg", 1, "could be the image's path"),
        ("file\tlabel\n1\ta.jpg\t0", 2, "Its columns are 'file', 'label'. Choose with path="),
        ("path,class,x1,y1\na.jpg,1,2,3", 1, "could be the label"),
        ("Pairs\nleft,right,label\na.jpg,b.jpg,1", 2, "could be the image's path"),
        ("0.5\ta.jpg", 1, "first column"),
        ("cat 3\na.jpg 0", 1, "no extension"),
        ("path\na.jpg\npath\nb.jpg", 3, "header"),
        ("a.jpg,1\nTotal,1", 2, "'Total,1'"),
        pytest.param(("a.jpg 0\n" * 5000 + "café.jpg 1").encode("cp1252"), 5001, "UTF-8", id="cp1252"),
        ("a.jpg 0\n".encode("utf-16"), 1, "UTF-8"),
        ("a.jpg 0\n".encode("utf-16-le"), 1, "UTF-8"),
        pytest.param(gzip.compress("a.jpg 0\ncafé.jpg 1".encode("cp1252")), 2, "UTF-8", id="gzip"),
        pytest.param("a.jpg 0\n" + "x" * 2_000_000, 2, "1,000,000", id="endless line"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, line, cause):
    file = write(tmp_path, content)
    with pytest.raises(hr.FormatError) as caught:
        len(ImageList(file))
    assert str(caught.value).startswith(f"{file}: line {line}: ")
    assert cause in str(caught.value)


def test_a_path_after_a_space_is_no_column(tmp_path):
    with pytest.raises(hr.FormatError, match=r"line 1: .*Put tabs or commas"):
        len(ImageList(write(tmp_path, "1 a.jpg\n2 b.jpg"), path=1))


@pytest.mark.parametrize("text", ["", "\n \n", "path,label\n"])
def test_an_empty_list_is_refused(tmp_path, text):
    with pytest.raises(hr.FormatError, match="lists no images"):
        len(ImageList(write(tmp_path, text)))


def test_a_missing_list_fails_on_first_use(tmp_path):
    source = ImageList(tmp_path / "absent.txt")
    assert "absent.txt" in repr(source)
    with pytest.raises(FileNotFoundError):
        len(source)


def test_a_missing_image_fails_alone(data):
    source = ImageList(write(data, "absent.jpg 0\nb.png 1\n"))
    assert source.fingerprint()
    assert source[1]["image"] == b"bb"
    with pytest.raises(FileNotFoundError, match=r"absent\.jpg"):
        source[0]


@pytest.mark.parametrize("label", ["{}", "{}.5 1", "masks/{}.png"])
def test_the_listing_travels_out_of_band(tmp_path, label):
    file = write(tmp_path, "".join(f"{index}.jpg {label.format(index)}\n" for index in range(10_000)))
    source, buffers, ids = ImageList(file), [], np.array([9_999, 0])
    len(source)
    file.unlink()
    pickled = pickle.dumps(source, 5, buffer_callback=buffers.append)
    copy = pickle.loads(pickled, buffers=[bytes(buffer) for buffer in buffers])
    assert len(pickled) < 2000
    assert [extent.file for extent in copy.locate(ids)] == [f"{tmp_path}/9999.jpg", f"{tmp_path}/0.jpg"]
    np.testing.assert_equal(copy.parse([b"", b""], ids), source.parse([b"", b""], ids))


@pytest.mark.parametrize("folder", ["", "{}/"])
def test_the_fingerprint_follows_the_data(data, tmp_path, folder):
    def fingerprint(place, text="@cats/a.jpg 0\n@b.png 1\n"):
        return ImageList(write(place, text.replace("@", folder.format(place)))).fingerprint()

    moved = shutil.copytree(data, tmp_path / "moved")
    assert fingerprint(data) == fingerprint(moved) == "faa581b2044cb646"  # Saved states hold it.
    assert fingerprint(data, "@cats/a.jpg 1\n@b.png 0\n") != fingerprint(moved)
    assert fingerprint(data, "@b.png 0\n@cats/a.jpg 1\n") != fingerprint(moved)
    (moved / "b.png").write_bytes(b"longer")
    assert fingerprint(data) != fingerprint(moved)


NAMES = st.from_regex(r"[a-cé猫0-9][a-cé猫0-9 ,;_'()-]{0,8}\.(jpg|JPEG|png)", fullmatch=True)
LABELS = [
    st.just([]),
    *(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=size, max_size=size) for size in (1, 3)),
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=1),
    st.lists(st.from_regex(r"[a-c]{1,3}( [a-c0-9]{1,3})?(\.png)?", fullmatch=True), min_size=1, max_size=1),
]


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    table=st.sampled_from(LABELS).flatmap(lambda label: st.lists(st.tuples(NAMES, label), min_size=1)),
    separator=st.sampled_from(" \t,;"),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC]),
    header=st.booleans(),
    bom=st.sampled_from(["", "\ufeff"]),
)
def test_what_is_written_is_read(tmp_path_factory, table, separator, newline, quoting, header, bom):
    lines = [["path", *["label"] * len(table[0][1])]] * header + [[name, *label] for name, label in table]
    text = io.StringIO()
    if separator == " ":
        text.writelines(" ".join(map(str, line)) + newline for line in lines)
    else:
        csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting).writerows(lines)
    expected = [(name, label if len(label) > 1 else next(iter(label), None)) for name, label in table]
    assert rows(write(tmp_path_factory.getbasetemp(), bom + text.getvalue())) == expected


@pytest.mark.skipif("HEADRACE_WILD" not in os.environ, reason="HEADRACE_WILD names no folder of real files")
@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("nvcaffe__tabs.txt", int),
        ("intel-caffe__crlf.txt", int),
        ("rankiqa__float_labels.txt", float),
        ("deeplab__mask_paths.txt", str),
        ("deeplab__no_label.txt", lambda: None),
        ("hashnet__80_labels.txt", lambda *labels: [int(label) for label in labels]),
    ],
)
def test_published_lists(name, convert):
    file = Path(os.environ["HEADRACE_WILD"], "lists", name)
    lines = map(str.split, file.read_text().splitlines())
    assert rows(file) == [(path.lstrip("./"), convert(*labels)) for path, *labels in lines]


def test_a_doubled_slash_after_the_dot_is_still_relative(data):
    assert ImageList(write(data, ".//b.png 1"))[0] == {"image": b"bb", "label": 1}


@pytest.mark.parametrize("password", ["4321/hunter", "4321?hunter", "a@b/hunter"])
def test_a_refused_url_shows_no_password_that_looks_like_a_server(data, password):
    with pytest.raises(ValueError, match=r"line 1: .*'ftp://\.\.\.'"):
        len(ImageList(write(data, f"ftp://me:{password}@127.0.0.1/a.jpg 1")))


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1/a.jpg", "s3://127.0.0.1:9/a.jpg", "http://127.0.0.1:x/a.jpg"]
)
def test_a_url_that_cannot_be_read_is_the_fault_of_the_list(data, url):
    file = write(data, f"b.png 0\n{url} 1")
    with pytest.raises(hr.FormatError) as caught:
        len(ImageList(file))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, ValueError)
        assert str(error).startswith(f"{file}: line 2: an image ")


@pytest.mark.parametrize("seed", range(40))
def test_the_columns_are_found_in_any_order_among_others(tmp_path, seed):
    rng = random.Random(seed)
    paths = [
        rng.choice([f"{n:04}" for n in range(9)] if seed % 2 else ["a b.jpg", "c,d;e.png"]) for _ in "abc"
    ]
    labels = rng.choice([[3, 0, 12], [0.5, 2.25, -1.5], ["pug", 'a "big", cat', "747"]])
    table = {rng.choice(["Image ID", "file_name", "PATH"]): paths, rng.choice(["label", "Label"]): labels}
    extras = {"index": [0, 1, 2], "split": ["train"] * 3, "note": ["", "two\nlines", "x"], "age": [4, 5.5, 6]}
    table |= dict(rng.sample(sorted(extras.items()), rng.randint(0, 4)))
    columns = rng.sample([[name, *cells] for name, cells in table.items()], len(table))
    writer = csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t|"), quoting=rng.choice([0, 1, 2]))
    writer.writerows([["Survey of 2024"], []][: rng.randint(0, 2)] + list(zip(*columns, strict=True)))
    assert repr(rows(write(tmp_path, text.getvalue()))) == repr(list(zip(paths, labels, strict=True)))


TITLES = "By,Ana\nDate,2024-01-02\n"


@pytest.mark.parametrize(
    ("text", "line", "columns", "expected"),
    [
        ("breed,name\npug,rex\nphoto,tom", 1, {"path": "name"}, [("rex", "pug"), ("tom", "photo")]),
        (f"{TITLES}sample,label\n007,pug", 1, {"path": "sample"}, [("007", "pug")]),
        (f"{TITLES}breed,path\npug,007", 1, {"path": "path"}, [("007", "pug")]),
        ("Year,2024\nNotes,none\nBy,Ana\nID,Breed\n007,pug", 4, {"path": "ID"}, [("007", "pug")]),
        ("dog,style\nrex,sketch\ntom,photo", 1, {"path": "dog"}, [("rex", "sketch"), ("tom", "photo")]),
        ("rex,photo\ntom,pug", 1, {"path": "rex"}, [("tom", "pug")]),
        ("rex,pug\ntom,tabby", 1, {"path": "rex"}, [("tom", "tabby")]),
        ("rex\ntom", 1, {"path": "rex"}, [("tom", None)]),
        ("label,sample\nSt.Paul,7\nRome,8", 1, {"path": "sample"}, [("7", "St.Paul"), ("8", "Rome")]),
        ("index,sample,label\n1,7,0\n2,8,1", 1, {"path": "sample"}, [("7", 0), ("8", 1)]),
        (",sample,label\n5234,7,0\n1234,8,1", 1, {"path": "sample"}, [("7", 0), ("8", 1)]),
        ("fold,sample,label\n1,7,0\n1,8,1", 1, {"path": "sample"}, [("7", 0), ("8", 1)]),
        ("url,class,sample\nweb/a.html,0,7\nweb/a.html,1,8", 1, {"path": 2}, [("7", 0), ("8", 1)]),
        ("breed,sample\n1,7\n0,8\n1,9", 1, {"path": "sample"}, [("7", 1), ("8", 0), ("9", 1)]),
        ("breed,sample\n0,7\n1,8", 1, {"path": "sample"}, [("7", 0), ("8", 1)]),
        ("score,sample\n0.5,7\n1.5,8", 1, {"path": "sample"}, [("7", 0.5), ("8", 1.5)]),
        ("name,id,camera\na.npy,1,2", 1, {"path": "name", "label": "id"}, [("a.npy", 1)]),
        ("file\tclass\t\na.jpg\t0\t7", 1, {"label": "class"}, [("a.jpg", 0)]),
        ("file\t\tclass\na.jpg\t7\t0", 1, {"label": "class"}, [("a.jpg", 0)]),
    ],
)
def test_a_table_in_doubt_is_refused_until_its_columns_are_named(tmp_path, text, line, columns, expected):
    file = write(tmp_path, text)
    with pytest.raises(
        hr.FormatError, match=f"line {line}: .*ts columns are .* Choose with path= and label="
    ):
        rows(file)
    assert repr(rows(file, **columns)) == repr(expected)


PAIRS = "Pairs\nleft,right,Genus,x,y\na.jpg,b.jpg,canis,1,2\n"


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        (PAIRS, {"path": "right", "label": "genus"}, ("b.jpg", "canis")),
        (PAIRS, {"path": "left", "label": ["y", "x"]}, ("a.jpg", [2, 1])),
        (PAIRS, {"path": 1, "label": "left"}, ("b.jpg", "a.jpg")),
        (PAIRS, {"label": "left"}, ("b.jpg", "a.jpg")),
        (PAIRS, {"path": "left", "label": []}, ("a.jpg", None)),
        ("dog,breed\nrex,pug", {"path": "dog"}, ("rex", "pug")),
        ("file;class;\na.jpg;0;7", {"label": "class"}, ("a.jpg", 0)),
        ("file,labels,,\na.jpg,0,1,0", {"label": [1, 2, 3]}, ("a.jpg", [0, 1, 0])),
        ("3,a.jpg", {"path": 1}, ("a.jpg", 3)),
        ("0\t3\ta.jpg", {"path": 2, "label": 1}, ("a.jpg", 3)),
        ("Name,Ana\nid,label\n007,pug", {"path": "id"}, ("007", "pug")),
        ("No. 1,No. 2\n5,007", {"path": "No. 2"}, ("007", 5)),
    ],
)
def test_columns_can_be_named(tmp_path, text, columns, expected):
    assert rows(write(tmp_path, text), **columns) == [expected]


@pytest.mark.parametrize("column", ["kind", 5])
def test_a_column_that_is_not_there_gets_those_that_are(tmp_path, column):
    with pytest.raises(
        hr.FormatError, match=f"no column {column!r}. Its columns are 'left', 'right', 'Genus'"
    ):
        rows(write(tmp_path, PAIRS), path="left", label=column)


@pytest.mark.parametrize("columns", [{"path": -1}, {"path": ["a"]}, {"label": 1.5}, {"label": [True]}])
def test_a_column_is_a_heading_or_a_position(columns):
    with pytest.raises(ValueError, match="a heading, or a position"):
        ImageList("list.txt", **columns)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("path,label,age\na.jpg,1,30", None),
        ("a.jpg 1\nb.jpg 2\nc.jpg 2.5", "line 3: '2.5' turns"),
        ("a.jpg 1 0.5", "line 1: '1 0.5' turns"),
        ("a.jpg 1\nb.jpg 1.5\nc.jpg 2.5", None),
    ],
)
def test_integers_that_are_made_floats_are_logged(tmp_path, caplog, text, said):
    rows(write(tmp_path, text))
    assert [said in message for message in caplog.messages] == [True] * bool(said)


def test_a_cache_is_named_after_the_samples_and_not_how_their_columns_were_chosen(data, tmp_path):
    file = write(data, "path,x,y\nb.png,1,2\n")
    seen = set()
    for label, caches, expected in [(None, 1, [1, 2]), (["x", "y"], 1, [1, 2]), ("y", 2, 2)]:
        (sample,) = hr.Pipeline(ImageList(file, label=label)).cache(tmp_path / "cache").open(workers=0)
        seen.update(os.listdir(tmp_path / "cache"))
        assert (np.array(sample["label"]).tolist(), len(seen)) == (expected, caches)


def lay_out(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.mark.parametrize(
    ("table", "ids", "found", "others"),
    [
        ("labels.csv", "001 1 1.5 a/b", "001.jpg 1.PNG 1.5.tif a/b.Jpeg", "1.xml"),
        ("trainLabels.csv", "1 2", "train/1.png train/2.png", "test/1.png test/2.png"),
        ("meta.csv", "1", "images/1.png", "masks/1.png .cache/1.png"),
        ("labels_test.csv", "1", "test/1.png", "train/1.png"),
        ("labels.csv", "1", "train/train/1.png", "train/1/2.png"),
        ("train.csv", "1.jpg 2.jpg", "train_images/1.jpg train_images/2.jpg", "test_images/1.jpg"),
        ("val.tsv", "a1 2.png", "images/a1.jpg images/2.png", ""),
        ("train.csv", "1 2", "1 2", "1.png train/1.png"),
    ],
)
def test_ids_find_their_images(tmp_path, table, ids, found, others):
    lay_out(tmp_path, f"{found} {others}")
    file = write(tmp_path, "id,label\n" + "".join(f"{name},7\n" for name in ids.split()), table)
    assert list(ImageList(file)) == [{"image": name.encode(), "label": 7} for name in found.split()]


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("zst", zstd)])
def test_a_compressed_table_is_read_whole_or_not_at_all(tmp_path, suffix, codec):
    lay_out(tmp_path, "train/0.png")
    table = codec.compress(b"id,label\n" + b"".join(b"%d,%d\n" % (n, n % 7) for n in range(50_000)))
    source = ImageList(write(tmp_path, table, f"train.csv.{suffix}"))
    assert (len(source), source[0]) == (50_000, {"image": b"train/0.png", "label": 0})
    for length in (20, len(table) // 3, len(table) // 2, len(table) - 1):
        with pytest.raises(hr.FormatError, match="data is cut short"):
            len(ImageList(write(tmp_path, table[:length], f"train.csv.{suffix}")))


def test_an_id_never_gets_another_splits_image_and_a_missing_one_fails_alone(tmp_path):
    lay_out(tmp_path, "train/2.png")
    file = write(tmp_path, "id,label\n1,0\n2,1\n", "test.csv")
    with pytest.raises(hr.FormatError, match=r"no image was found for '1'.* root="):
        len(ImageList(file))
    assert ImageList(file, tmp_path / "train")[1] == {"image": b"train/2.png", "label": 1}
    with pytest.raises(FileNotFoundError, match=r"train/1\.png"):
        ImageList(file, tmp_path / "train")[0]


def test_a_folder_that_the_table_is_not_named_after_must_be_given(tmp_path):
    lay_out(tmp_path, "scans/1.png masks/1.png")
    file = write(tmp_path, "id,label\n1,7\n", "meta.csv")
    with pytest.raises(hr.FormatError, match=r"no image was found for '1'.* root="):
        len(ImageList(file))
    assert list(ImageList(file, tmp_path / "scans")) == [{"image": b"scans/1.png", "label": 7}]


@pytest.mark.parametrize(
    ("files", "message"), [("1.jpg 1.png", "1.jpg or 1.png"), ("train/1.jpg images/1.jpg", "with root=")]
)
def test_an_id_with_two_images_is_refused(tmp_path, files, message):
    lay_out(tmp_path, files)
    with pytest.raises(hr.FormatError, match=message):
        len(ImageList(write(tmp_path, "id,label\n1,0\n", "train.csv")))


def test_a_long_url_in_a_message_loses_its_password_before_it_is_cut_short(tmp_path):
    with pytest.raises(hr.FormatError) as caught:
        rows(write(tmp_path, f"a.jpg,1\nb.jpg,http://me:{'hunter' * 50}@127.0.0.1/m.png\nc.jpg,1"))
    assert "hunter" not in str(caught.value)


def test_a_one_hot_table_of_many_classes(tmp_path):
    header, row = ",".join(f"n{index}" for index in range(30_000)), ",".join("0" * 29_999 + "1")
    assert rows(write(tmp_path, f"file,{header}\na.jpg,{row}")) == [("a.jpg", [0] * 29_999 + [1])]
