import os
import pty
import select
import subprocess
import sys

import relume
from relume.cli import terminal
from tests.support.tiny_models import tiny_model


def test_turns_and_commands(relume_command, tiny_llama):
    pipe, answers = relume.LLMPipeline(tiny_llama, threads=1), []
    for questions in (["Hello", "Why?"], ["Hello", "one\n\ntwo"], ["/usr is full"]):
        pipe.start_chat("Be brief.")
        answers += [pipe.generate(question, max_new_tokens=6) for question in questions]
    del answers[2]
    typed = '\ufeffHello\r\n\nWhy?\n/undo\n"""\none\n\ntwo\n"""\n/oops\n/clear\n//usr is full\n/exit\nNever read\n'
    done = relume_command("chat", tiny_llama, "--system", "Be brief.", "--max-new-tokens", 6, stdin=typed.encode())
    assert (done.status, done.out) == (0, "".join(f"{answer}\n" for answer in answers))
    assert "no command /oops" in done.err


def test_an_answer_cannot_steer_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "is_terminal", lambda stream: True)
    terminal.show_answer("a\033[2J\r\n\tb\x9b")
    assert capsys.readouterr().out == "a␛[2J\n\tb\ufffd"


def test_ctrl_c_ends_the_answer_and_not_the_chat(tmp_path):
    model = tiny_model(max_position_embeddings=100_000).save(tmp_path / "model")
    keyboard, screen = pty.openpty()
    # The child makes the terminal its own, so that Ctrl-C reaches it as a signal.
    code = "import os; os.login_tty(0); from relume.cli.main import main; raise SystemExit(main())"
    command = [sys.executable, "-c", code, "chat", model, "--threads", "1", "--regex", "[XY]{90000}"]
    process = subprocess.Popen(command, stdin=screen, stdout=screen, stderr=screen, env=os.environ | {"TERM": "dumb"})

    def press(keys, *expected):
        os.write(keyboard, keys)
        shown = b""
        while not any(text in shown for text in expected):
            assert select.select([keyboard], [], [], 60)[0], shown
            shown += os.read(keyboard, 4096)
        return shown

    try:
        press(b"", b">>> ")
        for _ in range(2):
            press(b"Hello\n", b"X", b"Y")
            assert b"stopped" in press(b"\x03", b">>> ")
        assert b"Forgot" in press(b"/undo\n", b">>> ")
        os.write(keyboard, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        os.close(keyboard)
        os.close(screen)


def test_a_piped_message_that_is_never_closed_is_an_error(relume_command, tiny_llama):
    done = relume_command("chat", tiny_llama, stdin=b'"""one\ntwo\n')
    assert (done.status, done.out) == (1, "")
    assert "ends inside a message" in done.err
