# Installs the library, with the files that find_package(kvtide) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(headers ${CMAKE_INSTALL_INCLUDEDIR}/kvtide)
install(FILES cachemgr/cache.h cachemgr/options.h cachemgr/pool.h cachemgr/profile.h
              cachemgr/size.h cachemgr/snapshot.h cachemgr/stats.h
        DESTINATION ${headers}/cachemgr)
install(FILES kernels/tokens.h DESTINATION ${headers}/kernels)

set(libraries kvtide_base kvtide_cachemgr kvtide_eviction kvtide_kernels)
if(KVTIDE_HAS_CUDA)
  list(APPEND libraries kvtide_cuda_kernels)
endif()
set_target_properties(kvtide_cachemgr PROPERTIES EXPORT_NAME kvtide)
install(TARGETS ${libraries} EXPORT kvtide-targets INCLUDES DESTINATION ${headers})

if(KVTIDE_C)
  install(FILES c/kvtide.h TYPE INCLUDE)
  install(TARGETS kvtide_c EXPORT kvtide-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(TARGETS kvtide_llama LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
  # Its paths are relative, since the prefix can be chosen after configuring.
  file(RELATIVE_PATH headers_from_libdir
    ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(c/kvtide.pc.in kvtide.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/kvtide.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/kvtide)
install(EXPORT kvtide-targets NAMESPACE kvtide:: DESTINATION ${package})
configure_file(cmake/kvtide-config.cmake.in kvtide-config.cmake @ONLY)
write_basic_package_version_file(kvtide-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kvtide-config.cmake
              ${PROJECT_BINARY_DIR}/kvtide-config-version.cmake
        DESTINATION ${package})
