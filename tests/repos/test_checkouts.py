import pytest

from swb.repos.checkouts import Checkout, Disk
from tests.repos.repositories import git, make_repo


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    (home / ".ssh").mkdir(parents=True)
    (home / ".ssh/config").write_text("Host other work\n  User git\n  HostName example.com\n")
    (home / ".gitconfig").write_text('[url "git@example.com:"]\n\tinsteadOf = ex:\n')
    monkeypatch.setenv("HOME", str(home))


def find_checkout(path):
    location = Disk().locate(path)
    return location and location.checkout


def repo_of(folder):
    return find_checkout(str(folder)).repo


@pytest.mark.parametrize(
    "remote",
    [
        "git@example.com:acme/api.git",
        "example.com:/acme/api",
        "ssh://git@example.com:2222/acme/api.git",
        "ssh://git@ssh.example.com:443/acme/api.git",
        "git+ssh://git@example.com/acme/api",
        "git://example.com/acme/api.git",
        "https://example.com/acme/api.git/",
        "https://WWW.Example.com/Acme/API",
        "https://user:se@cr/et#1@example.com/acme/api.git",
        "https://example.com/acme/api.git?token=secret",
        "https://example.com/scm/acme/api.git",
        "git@work:acme/api.git",
        "ex:acme/api",
    ],
)
def test_every_spelling_of_a_remote_is_one_repository(tmp_path, remote):
    root = make_repo(tmp_path / "some folder", remote)
    assert find_checkout(str(root / "not/there/yet.py")) == Checkout(
        root=str(root), repo="example.com/acme/api", name="api", branch="main"
    )


def test_azure_spellings_agree(tmp_path):
    ssh = make_repo(tmp_path / "a", "git@ssh.dev.azure.com:v3/acme/shop/api")
    https = make_repo(tmp_path / "b", "https://acme@dev.azure.com/acme/shop/_git/api")
    assert repo_of(ssh) == repo_of(https)


def test_repositories_that_share_a_name_differ(tmp_path):
    remotes = ["example.com:acme/api", "example.com:other/api", "example.org:acme/api", None, None]
    roots = [make_repo(tmp_path / str(n) / "api", remote) for n, remote in enumerate(remotes)]
    assert len({repo_of(root) for root in roots}) == len(remotes)


@pytest.mark.parametrize("remote", ["git@example.com:acme/api.git", None])
def test_worktrees_and_local_clones_are_their_source(tmp_path, remote):
    root = make_repo(tmp_path / "api", remote)
    git(root, "commit", "--allow-empty", "-m", "first")
    git(root, "worktree", "add", "-b", "fix/login", tmp_path / "tree")
    git(tmp_path, "clone", "api", "clone")
    git(tmp_path, "clone", "--bare", f"file://{root}", "bare.git")
    git(tmp_path, "clone", "bare.git", "second")
    (tmp_path / "link").symlink_to(root)
    copies = ["tree", "clone", "second", "link"]
    assert {repo_of(tmp_path / copy) for copy in copies} == {repo_of(root)}
    assert find_checkout(str(tmp_path / "tree")).branch == "fix/login"
    assert find_checkout(str(tmp_path / "tree")).name == "api"


def test_a_detached_head_shows_its_commit(tmp_path):
    root = make_repo(tmp_path / "api")
    git(root, "commit", "--allow-empty", "-m", "first")
    git(root, "checkout", "--detach")
    assert find_checkout(str(root)).branch == git(root, "rev-parse", "HEAD")[:7]


def test_a_config_saved_on_windows_is_read(tmp_path):
    root = make_repo(tmp_path / "api", None)
    config = '\ufeff[Remote "up"]\r\n\tURL = "https://example.com/acme/api" ; ours\r\n'
    (root / ".git/config").write_bytes(config.encode())
    assert repo_of(root) == "example.com/acme/api"


def test_remotes_that_point_at_each_other_end(tmp_path):
    make_repo(tmp_path / "a", "../b")
    assert find_checkout(str(make_repo(tmp_path / "b", "../a"))) is not None


@pytest.mark.parametrize("cwd", ["", "relative", "/no/such/folder", "/nul\0", "/" + "x" * 5000])
def test_other_folders_have_no_checkout(cwd):
    assert find_checkout(cwd) is None


def test_a_known_checkout_starts_no_process_until_it_changes(tmp_path, monkeypatch):
    root, disk = make_repo(tmp_path / "api", None), Disk()
    git(root, "commit", "--allow-empty", "-m", "first")
    git(root, "config", "include.path", "more")
    (root / ".git/more").touch()
    known = disk.locate(str(root)).checkout
    (root / "a.py").touch()
    git(root, "add", "a.py")
    git(root, "commit", "-m", "second")
    with monkeypatch.context() as patch:
        patch.delattr("subprocess.run")
        assert disk.locate(str(root / "a.py")).checkout == known
    git(root, "switch", "-c", "login")
    (root / ".git/more").write_text('[remote "origin"]\nurl = ex:acme/shop\n')
    moved = Checkout(str(root), "example.com/acme/shop", "shop", "login")
    assert disk.locate(str(root)).checkout == moved


def test_a_mirror_is_another_address_of_the_same_repository(tmp_path):
    root, disk = make_repo(tmp_path / "api", "hg::https://me:s3cr3t@example.com/acme/api"), Disk()
    git(root, "remote", "add", "plain", "https://example.com/acme/api")
    git(root, "remote", "add", "subtree", "https://example.com/acme/lib")
    git(root, "config", "url.https://mirror.example/gh/.insteadOf", "https://example.com/")
    disk.locate(str(root))
    (clone,) = disk.unlogged.values()
    assert (clone.repo, *clone.same) == ("example.com/acme/api", "mirror.example/gh/acme/api")
    assert clone.upstream == clone.former == ()


def test_a_former_address_outlasts_the_commit_by_which_the_clone_was_known(tmp_path):
    root, disk = make_repo(tmp_path / "api", "example.com:acme/old"), Disk()
    git(root, "commit", "--allow-empty", "-m", "first")
    for address in ("acme/old", "acme/new", "acme/newer"):
        git(root, "remote", "set-url", "origin", f"example.com:{address}")
        disk.locate(str(root))
        git(root, "commit", "--amend", "--allow-empty", "-m", address)
        git(root, "reflog", "expire", "--expire=now", "--all")
        git(root, "prune")
        disk.locate(str(root), max_age_s=0)
    (clone,) = disk.unlogged.values()
    assert clone.former == ("example.com/acme/new", "example.com/acme/old")


def test_an_empty_git_folder_is_passed_over(tmp_path):
    root = make_repo(tmp_path / "api")
    (root / "sandboxed/.git").mkdir(parents=True)
    assert find_checkout(str(root / "sandboxed")).root == str(root)
