"""The nybble command, with and without an Xe device."""

import json
import os
import subprocess
import tempfile
import unittest


def nybble(*arguments, **settings):
    return subprocess.run(
        [os.environ["NYBBLE"], *arguments],
        env={**os.environ, **settings},
        capture_output=True,
        text=True,
        check=False,
    )


def report(*arguments, **settings):
    return json.loads(nybble(*arguments, "--json", **settings).stdout)


class Command(unittest.TestCase):
    def test_info_says_why_there_is_no_device(self):
        with tempfile.TemporaryDirectory() as empty:
            no_driver = {"OCL_ICD_VENDORS": empty, "OCL_ICD_FILENAMES": ""}
            self.assertRegex(nybble("info", **no_driver).stdout, "no device xe:0: .*intel-opencl")
            refused = nybble("gemm", "--device=xe", **no_driver)
        self.assertEqual(refused.returncode, 2)
        self.assertIn("intel-opencl-icd", refused.stderr)

    def test_a_model_is_listed_only_when_forced_and_no_xe_is_the_default(self):
        info = report("info", NYBBLE_XE_ARCH="")
        self.assertFalse(any("as a model" in device["model"] for device in info["devices"]))
        best = report("info", NYBBLE_XE_ARCH=info["xe_architectures"][0])["best_device"]
        self.assertEqual(best, info["best_device"])
        self.assertNotIn("xe", best)

    def test_gemm_verifies_and_times(self):
        forced = {"NYBBLE_XE_ARCH": report("info")["xe_architectures"][0]}
        absence = report("info", **forced)["no_xe_device"]
        if absence and not os.environ.get("NYBBLE_REQUIRE_XE"):
            self.skipTest(absence)
        shape = ["--m=3", "--n=256", "--k=256", "--iterations=1", "--rotate=1"]
        result = report("gemm", "--device=xe", "--b=nvfp4", "--bias", *shape, **forced)
        self.assertTrue(result["passed"])
        self.assertTrue(result["kernel"].startswith(f"xe/{forced['NYBBLE_XE_ARCH']}/"))
        self.assertGreater(min(result["us"], result["limit_us"]), 0)


if __name__ == "__main__":
    unittest.main()
