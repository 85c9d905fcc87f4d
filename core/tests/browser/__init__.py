"""The dashboard, in Chromium, on real runs. AGL_SCREENSHOTS names a folder to keep pictures in."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.figures", f"{__name__}.pages")
