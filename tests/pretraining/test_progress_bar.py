from types import SimpleNamespace

from dyadlib.lab import progress


def test_notebook_bar_updates_one_line_and_ends_without_timings(monkeypatch, capsys):
    shown = []
    handle = SimpleNamespace(update=lambda forms, raw: shown.append(forms["text/plain"]))
    monkeypatch.setattr(progress, "_in_notebook", lambda: True)
    monkeypatch.setattr("IPython.display.display", lambda *args, **kwargs: handle)
    with progress.progress_bar("OPT", total=10, done=4) as bar:
        bar.update(6)
    assert "4/10" in shown[0]
    assert shown[-1] == "OPT: 10 steps"
    assert capsys.readouterr().err == ""


def test_terminal_gets_a_bar_and_a_log_file_does_not(monkeypatch, capsys):
    for is_terminal in (True, False):
        monkeypatch.setattr("sys.stderr.isatty", lambda answer=is_terminal: answer)
        with progress.progress_bar("OPT", total=10) as bar:
            bar.update(10)
        assert ("10/10" in capsys.readouterr().err) == is_terminal
