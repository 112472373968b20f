"""The page on quantized files shows the stored results."""

from benchmarks import quantized_page


def test_the_table_is_that_of_the_stored_results():
    page = quantized_page.PAGE.read_text()
    assert quantized_page.fill_page(page) == page


def test_a_row_names_its_baseline_and_its_memory():
    row = {"times": {"quantized": {"us": 480.2}, "fp16": {"us": 1750.0}}, "speedup": 3.64}
    row |= {"weights_mib": {"quantized": 663.0, "fp16": 2357.5}, "tuning_s": 30, "card": "NVIDIA X"}
    assert quantized_page.table({"decoder": row}).splitlines()[-1] == (
        "| decoder | 480 | fp16 | 1,750 | 3.64× | 30 | 663 MiB of weights against 2,358 | X |"
    )
