import pytest

from glisk.tasks.extraction.schema_dates import SchemaDates

DAY = r"\d{4}-\d{2}-\d{2}"


@pytest.mark.parametrize(
    ("pattern", "printed", "wanted"),
    [
        (rf"^{DAY}T\d\d:\d\d:\d\d$", "25/12/2018 8:13 PM", "2018-12-25T20:13:00"),
        (rf"^{DAY} \d\d:\d\d$", "25/12/2018 8:13 PM", "2018-12-25 20:13"),
        (DAY, "25/12/2018 8:13 PM", "2018-12-25"),
        (r"^202\d-\d\d-\d\d$", "25/12/2024", "2024-12-25"),
    ],
)
def test_a_pattern_for_a_date_is_not_forced_on_the_model(pattern, printed, wanted):
    dates = SchemaDates({"type": "string", "pattern": pattern})
    assert "pattern" not in dates.schema
    assert dates.normalised(printed) == (wanted, {})


@pytest.mark.parametrize("pattern", [r"^\d{4}", r"^\d{4}-[A-Z0-9-]+$"])
def test_a_reference_number_that_starts_with_a_year_is_no_date(pattern):
    dates = SchemaDates({"type": "string", "pattern": pattern})
    assert dates.schema == dates.wanted
    assert dates.normalised("2024-7-3") == ("2024-7-3", {})
