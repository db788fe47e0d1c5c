// A static glibc would load the host's NSS modules, and with them the host's own glibc, which crashes unless the two
// are of one version. From 2.34 on, `files` and `dns` are built in, so the program keeps to those.

#include <nss.h>

__attribute__((constructor)) static void use_only_built_in_services(void) {
  __nss_configure_lookup("hosts", "files dns");
  __nss_configure_lookup("passwd", "files");
  __nss_configure_lookup("group", "files");
}
