from opsarena.simulators.curriculum import Curriculum

LEVELS = [[]] * 3


def test_it_promotes_and_demotes_on_whole_windows():
    curriculum = Curriculum(LEVELS, promote_at=0.7, demote_below=0.3, window=10)
    reports = [(5, 5), (3, 5), (5, 10), (9, 10), (10, 10), (2, 10), (0, 10), (0, 10)]
    assert [curriculum.update(*report, progress=0) for report in reports] == [0, 1, 1, 2, 2, 1, 0, 0]


def test_a_deadline_promotes_and_bounds_demotion():
    curriculum = Curriculum(LEVELS, demote_below=0.3, window=1, deadlines=(0.3, 0.7))
    assert [curriculum.update(0, 1, progress) for progress in (0.29, 0.3, 0.5, 0.7, 1)] == [0, 1, 1, 2, 2]
