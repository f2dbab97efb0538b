"""How long the feature browser takes to open 32,768 features, in headless Chromium.

python benchmarks/browsing.py [STORE]

The features are a real run's, repeated in a copy of the store's database.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from stages.report.site import write_report
from store import Store, database

FEATURES = 32_768
_REPEAT = f"""
CREATE TEMP TABLE chosen AS FROM feature_rows WHERE key = (SELECT max(key) FROM feature_rows)
    AND len(starts) > 0;
DELETE FROM feature_rows;
INSERT INTO feature_rows
SELECT chosen.* REPLACE (row_number() OVER () - 1 AS feature)
FROM range({FEATURES} // (SELECT count(*) FROM chosen) + 1), chosen LIMIT {FEATURES};
DELETE FROM scores
"""


def main(root: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        shutil.copy(root / database.FILE, scratch)
        with (store := Store(Path(scratch))).transaction() as db:
            db.execute(_REPEAT)
        write_report(store, site := Path(scratch, "site"))
        browser, times = driver.chromium.launch(executable_path=shutil.which("chromium")), []
        for _ in range(5):
            page, start = browser.new_page(), time.perf_counter()
            page.goto((site / "features.html").as_uri())
            page.wait_for_selector("#detail mark")
            times.append(time.perf_counter() - start)
            shown = page.inner_text("#count")
            page.close()
        size = (site / "data/features-1.js").stat().st_size / 1e6
    print(f"Features {shown}, from {size:.0f} MB: {statistics.median(times):.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "tempbench-store"))
