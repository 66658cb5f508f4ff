import time

import kubetrain as kt
from kubetrain.session.output import Output
from tests.support.tasks import fit


class SlowToSave(kt.Extension):
    def __call__(self, trainer):
        trainer.publish_status()
        trainer.save()

    def state_dict(self):
        time.sleep(0.05)
        return {}

    def load_state_dict(self, state):
        pass


def test_the_training_time_never_falls_since_the_operator_takes_that_for_lost_work(tmp_path, monkeypatch):
    beats, show = [], Output.show_status
    monkeypatch.setattr(Output, "show_status", lambda output, beat: (beats.append(beat), show(output, beat)))
    for iterations in (3, 6):
        fit(output=tmp_path, epochs=None, iterations=iterations, extensions=[SlowToSave()])
    seconds = [beat.training_seconds for beat in beats]
    assert seconds == sorted(seconds)
    assert seconds[-1] > 0
    assert beats[-1].saving_seconds >= 3 * 0.05
